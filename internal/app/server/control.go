package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/agent/follow"
	"github.com/weirhq/weir/internal/api/client"
	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/control"
)

// Control configures the node's control plane. A node either runs its own, or follows that of
// another node.
type Control struct {
	// Follow lists the admin URLs of the control plane to follow. If it is empty, the node runs its
	// own.
	Follow []string
	// Token authenticates the node to the control plane in Follow.
	Token string
	// TLS configures connections to the URLs in Follow. It may be nil.
	TLS *tls.Config

	// Database is the postgres:// URL of the database for the node's own control plane. If it is
	// empty, the control plane uses SQLite in the data dir.
	Database string
	// MaxExemption is the longest that a temporary exemption may last.
	MaxExemption time.Duration
	// History is how long the control plane keeps its records of traffic.
	History time.Duration
	// ReplaceVersion, if it is the number of the version that the database enforces, allows the
	// policy file to replace that version.
	ReplaceVersion int64

	// NodeName identifies the node to the control plane. The default is the host's name and the
	// port of Config.Listen.
	NodeName string
	// StaleAfter is how long the control plane may be unreachable before the node reports its
	// policy as stale.
	StaleAfter time.Duration
}

// HasPolicy reports whether the node enforces a Weir policy. It is false only for a node that
// serves nothing but Envoy's configuration files, and so has no control plane.
func (c *Config) HasPolicy() bool {
	return c.PolicyFile != "" || c.EnvoyConfig == "" || len(c.Control.Follow) > 0 || c.Control.Database != ""
}

// nodeName returns the node's name, which stays the same across restarts.
func (c *Config) nodeName() string {
	host, _ := os.Hostname() // without a host name, the port is still useful
	_, port, _ := net.SplitHostPort(c.Listen)
	return cmp.Or(c.Control.NodeName, strings.TrimSuffix(host+":"+port, ":"))
}

// joinControl creates the node's event sink. For a node with a policy it also creates the follower,
// which keeps the policy current, and opens the node's own control plane unless the node follows
// another. The leave function closes all of these.
func (n *node) joinControl() (leave func() error, err error) {
	options := follow.Options{
		Name:       n.nodeName(),
		Region:     n.Fleet.Region.Name,
		DataDir:    n.Store.DataDir,
		StaleAfter: n.Control.StaleAfter,
		Logger:     n.Logger,
		HasFile:    n.PolicyFile != "",
		OnVersion:  n.logPolicyLoaded,
		Describe:   n.addGatewayDetail,
		OnForces: func(forces []fleet.Force) {
			if n.gateway != nil {
				n.gateway.SetForces(forces)
			}
		},
	}
	disconnect := func() {}
	switch {
	case !n.HasPolicy():
		n.events = event.NewSink(event.Log(n.Logger))
		n.saves = &event.Saves{Events: n.events}
		return func() error {
			n.events.Close()
			return nil
		}, nil
	case len(n.Control.Follow) > 0:
		c, err := client.New(client.Options{
			Nodes:   n.Control.Follow,
			Token:   n.Control.Token,
			TLS:     n.Control.TLS,
			Timeout: follow.Timeout,
		})
		if err != nil {
			return nil, fmt.Errorf("--control: %w", err)
		}
		options.Control = c
		disconnect = c.Close
	default:
		n.plane, err = control.Open(control.Options{
			Database:       n.Control.Database,
			DataDir:        n.Store.DataDir,
			File:           n.PolicyFile,
			RootToken:      n.AdminToken,
			MaxExemption:   n.Control.MaxExemption,
			History:        n.Control.History,
			NodeName:       n.nodeName(),
			ReplaceVersion: n.Control.ReplaceVersion,
		})
		if err != nil {
			return nil, err
		}
		options.Control = n.plane.Local()
		if !n.Control.isRemote() {
			options.Control = controlOnDisk{options.Control, n.databaseFailed}
		}
	}
	n.follower = follow.New(options)
	n.events = n.follower.Events
	n.saves = n.follower.Saves
	return func() error {
		n.follower.Close()
		disconnect()
		if n.plane != nil {
			return n.plane.Close()
		}
		return nil
	}, nil
}

// checkTakeover returns an error if the node's policy file is not allowed to replace the policy
// that its database enforces. It writes nothing.
func (n *node) checkTakeover(ctx context.Context) error {
	if n.PolicyFile == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, shortRecordTime)
	defer cancel()
	return n.plane.CheckTakeover(ctx)
}

// firstPolicy blocks until a policy is in force, and returns the background tasks that keep the
// policy file loaded. The file argument is nil for a node without a policy file.
func (n *node) firstPolicy(ctx context.Context, file *parsedPolicy) (tasks []func(context.Context), err error) {
	n.follower.Attach(n.policy)
	if n.plane != nil {
		// A node that already has a policy serves it even if the database is unusable, unless the
		// database belongs to a newer release.
		err := n.prepareDatabase(ctx)
		if errors.Is(err, control.ErrNewerSchema) {
			return nil, err
		}
		if err != nil {
			if n.PolicyFile == "" && !n.follower.HasVersion() {
				return nil, err
			}
			n.events.Failure(event.ControlFailing)(err)
		}
	}
	if file != nil {
		// Recording the file changes the fleet's policy, so the ports must be bound first: the
		// start must not fail after that change.
		if err := n.listen(); err != nil {
			return nil, err
		}
		tasks, err = n.startFile(ctx, file)
		if err != nil {
			return nil, err
		}
	}
	return tasks, n.follower.WaitForPolicy(ctx)
}

// isRemote reports whether the database is a server, PostgreSQL, and not a local file.
func (c *Control) isRemote() bool { return strings.Contains(c.Database, "://") }

// prepareDatabase creates or migrates the control plane's tables. It ignores a failure of
// PostgreSQL, which may come back, unless the schema is that of a newer release.
func (n *node) prepareDatabase(ctx context.Context) error {
	if n.Control.isRemote() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
	}
	err := n.plane.Prepare(ctx)
	switch {
	case err == nil || errors.Is(err, control.ErrNewerSchema):
		return err
	case n.Control.isRemote():
		return nil
	}
	return fmt.Errorf(
		"%w; if the disk is full, make room; if the file is damaged, move it away, and restore a backup with `weir restore`",
		err,
	)
}
