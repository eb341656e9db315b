// Package demo is a toy shop behind a node's gateway, and the story that `weir demo` tells with it.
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

// Demo has the shop, and a folder for a node.
type Demo struct {
	Dir, GatewayFile string
	shop             *shop
}

// New starts the shop. Close it when done.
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

// Close comes after the node has stopped.
func (d *Demo) Close() {
	_ = d.shop.Close() // it has nothing to save
	_ = os.RemoveAll(d.Dir)
}

// Node is where one listens, and its admin's token.
type Node struct{ Admin, Gateway, Token string }

// Welcome is what a newcomer needs to look around.
type Welcome struct {
	Console string `json:"console"`
	Admin   string `json:"admin"`
	Gateway string `json:"gateway"`
	Token   string `json:"token"`
}

// Print writes it for a person.
func (w Welcome) Print(out io.Writer) {
	fmt.Fprintf(out, "Weir is protecting a toy shop. Open the console:\n\n  %s\n\nOr, in another terminal:\n\n"+
		"  export WEIR_ADMIN=%s WEIR_TOKEN=%s\n  weir denial list\n  weir explain tenant=initech\n  curl -i -H 'X-Tenant: acme' %s/products/1\n\n"+
		"Version 3 is in shadow, and waits for your approval. Ctrl-C ends the demo.\n\n", w.Console, w.Admin, w.Token, w.Gateway)
}

// Run tells the story over and over, until the context ends.
func (d *Demo) Run(ctx context.Context, n Node, welcome func(Welcome), say func(string)) error {
	if err := publish(ctx, n); err != nil && ctx.Err() == nil {
		return fmt.Errorf("set the demo's node up: %w", err)
	} else if err != nil {
		return nil
	}
	welcome(Welcome{Console: n.Admin + "/#token=" + n.Token, Admin: n.Admin, Gateway: n.Gateway, Token: n.Token})
	callers := newCrowd(n.Gateway)
	defer callers.wait()
	for i := 0; ctx.Err() == nil; i++ {
		s := story()[i%len(story())]
		say(s.news)
		d.shop.isDown.Store(s.outage)
		if seen := callers.play(ctx, s).String(); seen != "" {
			say("  " + seen)
		}
	}
	return nil
}

// publish enforces the first policy, and has someone else put a tighter one in shadow.
func publish(ctx context.Context, n Node) error {
	post := func(token, path string, question, answer any) error {
		c, err := client.New(client.Options{Nodes: []string{n.Admin}, Token: token, Timeout: time.Minute})
		if err != nil {
			return err
		}
		defer c.Close()
		return c.Admin(ctx, http.MethodPost, path, question, answer)
	}
	var editor control.Token
	var v control.Version
	err := post(
		n.Token,
		"/v1/policy/apply",
		control.Proposal{Document: policy.Document{Source: firstPolicy}, Reason: "the shop's first limits"},
		&v,
	)
	if err == nil {
		err = post(n.Token, "/v1/tokens", map[string]any{"name": "demo-editor", "role": control.Editor}, &editor)
	}
	if err == nil {
		tighter := strings.Replace(firstPolicy, "rate: 60/s\n    burst: 120", "rate: 40/s\n    burst: 80", 1)
		err = post(
			editor.Secret,
			"/v1/policy/versions",
			control.Proposal{Document: policy.Document{Source: tighter}, Reason: "leave the shop more room in a flood"},
			&v,
		)
	}
	if err == nil {
		err = post(
			editor.Secret,
			fmt.Sprintf("/v1/policy/versions/%d/promote", v.Number),
			control.Promotion{To: "shadow"},
			&v,
		)
	}
	return err
}
