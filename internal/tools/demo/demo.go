// Package demo implements `weir demo`, which sends scripted traffic through a node's gateway to a
// toy shop. demo.go sets the node up, shop.go is the backend, and story.go has the scenes and their
// traffic.
package demo

import (
	"context"
	_ "embed"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/api/client"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/limit/policy"
)

var (
	//go:embed policy.yaml
	firstPolicy string
	//go:embed gateway.yaml
	gatewayFile string
)

// Demo holds the running shop, and the files for the node that the caller starts in front of it.
type Demo struct {
	// Dir is a temporary folder for the node, and GatewayFile is the path of its gateway file.
	Dir, GatewayFile string
	shop             *shop
}

// New starts the shop on a loopback port, and writes a gateway file for it. Call Close when done.
func New() (d *Demo, err error) {
	d = &Demo{}
	d.shop, err = openShop()
	if err != nil {
		return nil, err
	}
	d.Dir, err = os.MkdirTemp("", "weir-demo-")
	if err == nil {
		d.GatewayFile = filepath.Join(d.Dir, "gateway.yaml")
		err = os.WriteFile(d.GatewayFile, []byte(strings.Replace(gatewayFile, "BACKEND", d.shop.url, 1)), 0o600)
	}
	if err != nil {
		d.Close()
		return nil, err
	}
	return d, nil
}

// Close stops the shop and deletes Dir. Call it after the node has stopped.
func (d *Demo) Close() {
	_ = d.shop.Close() // The shop has nothing to save.
	_ = os.RemoveAll(d.Dir)
}

// Node holds the admin URL, the gateway URL and the admin token of the demo's node.
type Node struct{ Admin, Gateway, Token string }

// Welcome holds the URLs and the token that a user needs to explore the demo.
type Welcome struct {
	Console string `json:"console"`
	Admin   string `json:"admin"`
	Gateway string `json:"gateway"`
	Token   string `json:"token"`
}

// Print writes instructions for opening the console and trying some commands.
func (w Welcome) Print(out io.Writer) {
	fmt.Fprintf(out, "Weir is protecting a toy shop. Open the console:\n\n  %s\n\n", w.Console)
	fmt.Fprint(out, "Or, in another terminal:\n\n")
	fmt.Fprintf(out, "  export WEIR_ADMIN=%s WEIR_TOKEN=%s\n", w.Admin, w.Token)
	fmt.Fprint(out, "  weir denial list\n  weir explain tenant=initech\n")
	fmt.Fprintf(out, "  curl -i -H 'X-Tenant: acme' %s/products/1\n\n", w.Gateway)
	fmt.Fprint(out, "Version 3 is in shadow, and waits for your approval. Ctrl-C ends the demo.\n\n")
}

// Run publishes the demo's policies on the node, calls welcome, and then repeats the scenes until
// ctx ends. It calls say with each line of narration. It returns an error only if publishing fails.
func (d *Demo) Run(ctx context.Context, n Node, welcome func(Welcome), say func(string)) error {
	if err := publish(ctx, n); err != nil {
		if ctx.Err() != nil {
			return nil // The user ended the demo.
		}
		return fmt.Errorf("set the demo's node up: %w", err)
	}
	welcome(Welcome{Console: n.Admin + "/#token=" + n.Token, Admin: n.Admin, Gateway: n.Gateway, Token: n.Token})
	callers := newLoadGenerator(n.Gateway)
	defer callers.wait()
	scenes := story()
	for i := 0; ctx.Err() == nil; i++ {
		s := scenes[i%len(scenes)]
		say(s.caption)
		d.shop.isDown.Store(s.outage)
		seen := callers.play(ctx, s).String()
		if seen != "" {
			say("  " + seen)
		}
	}
	return nil
}

// publish enforces the first policy as the admin, and then puts a tighter policy in shadow as an
// editor, so that the user has a version to approve.
func publish(ctx context.Context, n Node) error {
	post := func(token, path string, payload, result any) error {
		c, err := client.New(client.Options{Nodes: []string{n.Admin}, Token: token, Timeout: time.Minute})
		if err != nil {
			return err
		}
		defer c.Close()
		return c.Admin(ctx, http.MethodPost, path, payload, result)
	}
	var v control.Version
	first := control.Proposal{Document: policy.Document{Source: firstPolicy}, Reason: "the shop's first limits"}
	if err := post(n.Token, "/v1/policy/apply", first, &v); err != nil {
		return err
	}

	var editor control.Token
	newToken := map[string]any{"name": "demo-editor", "role": control.Editor}
	if err := post(n.Token, "/v1/tokens", newToken, &editor); err != nil {
		return err
	}

	source := strings.Replace(firstPolicy, "rate: 60/s\n    burst: 120", "rate: 40/s\n    burst: 80", 1)
	tighter := control.Proposal{
		Document: policy.Document{Source: source},
		Reason:   "leave the shop more room in a flood",
	}
	if err := post(editor.Secret, "/v1/policy/versions", tighter, &v); err != nil {
		return err
	}
	promotePath := fmt.Sprintf("/v1/policy/versions/%d/promote", v.Number)
	return post(editor.Secret, promotePath, control.Promotion{To: "shadow"}, &v)
}
