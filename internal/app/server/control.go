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

// Control says which control plane a node holds or follows.
type Control struct {
	// Follow has the admin URLs of another's. It is empty for the node to hold its own.
	Follow []string
	Token  string
	TLS    *tls.Config

	Database              string
	MaxExemption, History time.Duration
	// ReplaceVersion, if it is the enforced version, lets a policy file take the database over.
	ReplaceVersion int64

	NodeName   string
	StaleAfter time.Duration
}

// HasPolicy is false for a node that serves only Envoy files, and has no control plane.
func (c *Config) HasPolicy() bool {
	return c.PolicyFile != "" || c.EnvoyConfig == "" || len(c.Control.Follow) > 0 || c.Control.Database != ""
}

// nodeName lasts through a restart.
func (c *Config) nodeName() string {
	host, _ := os.Hostname() // the port alone still tells something
	_, port, _ := net.SplitHostPort(c.Listen)
	return cmp.Or(c.Control.NodeName, strings.TrimSuffix(host+":"+port, ":"))
}

// joinControl makes the node's sink of events, and its follower and control plane if it has those.
func (n *node) joinControl() (leave func() error, err error) {
	options := follow.Options{
		Name: n.nodeName(), Region: n.Fleet.Region.Name, DataDir: n.Store.DataDir, StaleAfter: n.Control.StaleAfter,
		Logger: n.Logger, HasFile: n.PolicyFile != "", OnVersion: n.announce, Describe: n.describe,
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
		return func() error { n.events.Close(); return nil }, nil
	case len(n.Control.Follow) > 0:
		c, err := client.New(
			client.Options{
				Nodes:   n.Control.Follow,
				Token:   n.Control.Token,
				TLS:     n.Control.TLS,
				Timeout: follow.Timeout,
			},
		)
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

// checkTakeover stops a node whose policy file may not replace what its database enforces.
func (n *node) checkTakeover(ctx context.Context) error {
	if n.PolicyFile == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, shortRecordTime)
	defer cancel()
	return n.plane.CheckTakeover(ctx)
}

// firstPolicy returns once one is in force, with the tasks that keep it up to date. The file is
// nil for a node that has none.
func (n *node) firstPolicy(ctx context.Context, file *parsedPolicy) (tasks []func(context.Context), err error) {
	n.follower.Attach(n.policy)
	if n.plane != nil {
		// A node that has a policy serves it, whatever has become of the database.
		if err := n.prepareDatabase(
			ctx,
		); errors.Is(err, control.ErrNewerSchema) ||
			err != nil && n.PolicyFile == "" && !n.follower.HasVersion() {
			return nil, err
		} else if err != nil {
			n.events.Failure(event.ControlFailing)(err)
		}
	}
	if file != nil {
		// Recording the file changes the fleet's policy, so the ports must be this node's by then.
		if err := n.listen(); err != nil {
			return nil, err
		}
		tasks, err = n.startFile(ctx, file)
		if err != nil {
			return nil, err
		}
	}
	return tasks, n.follower.First(ctx)
}

func (c *Control) isRemote() bool { return strings.Contains(c.Database, "://") }

// prepareDatabase lets PostgreSQL be down, since it may come back.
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
