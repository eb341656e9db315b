package admin

import (
	"context"
	"net/http"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control"
)

// This file has the handlers for tokens, the audit log, backups, and the nodes' own calls.

// Caller is the response to GET /v1/whoami: whose token the call has, and which node it has
// reached.
type Caller struct {
	Name string       `json:"name"`
	Role control.Role `json:"role"`
	Node string       `json:"node"`
	// NoControlPlane is set if the node holds no control plane, and says why.
	NoControlPlane string `json:"no_control_plane,omitempty"`
}

func (a *API) whoami(c *call) (any, error) {
	return Caller{Name: c.actor.Name, Role: c.actor.Role, Node: a.Node, NoControlPlane: a.Absent}, nil
}

// NewToken is the body of a request to create a token.
type NewToken struct {
	Name string       `json:"name"`
	Role control.Role `json:"role"`
}

func (a *API) tokens(c *call) (any, error) { return listAs("tokens")(a.Plane.Tokens(c.Context())) }

func (a *API) createToken(ctx context.Context, actor control.Actor, wanted NewToken) (control.Token, error) {
	return a.Plane.CreateToken(ctx, actor, wanted.Name, wanted.Role)
}

func (a *API) revokeToken(c *call) (any, error) {
	return a.Plane.RevokeToken(c.Context(), c.actor, c.PathValue("name"))
}

func (a *API) audit(c *call) (any, error) {
	c.allowParams("actor", "action", "subject", "node", "since", "until", "after", "latest", "limit")
	filter := control.Filter{
		Actor:   c.text("actor"),
		Action:  c.text("action"),
		Subject: c.text("subject"),
		Node:    c.text("node"),
		Since:   c.instant("since"),
		Until:   c.instant("until"),
		After:   c.count("after"),
		Latest:  c.flag("latest"),
		Most:    c.limit(),
	}
	return queryIfValid(c, func(ctx context.Context) (control.AuditPage, error) { return a.Plane.Entries(ctx, filter) })
}

// backupWriter notes whether the response has begun, after which no error response can be sent.
type backupWriter struct {
	http.ResponseWriter
	began bool
}

func (w *backupWriter) Write(b []byte) (int, error) {
	if !w.began {
		w.Header().Set("Content-Type", "application/jsonl")
		w.Header().Set("Cache-Control", "no-store")
	}
	w.began = true
	return w.ResponseWriter.Write(b)
}

func (a *API) backup(c *call) (any, error) {
	w := &backupWriter{ResponseWriter: c.w}
	err := a.Plane.Backup(c.Context(), c.actor, w)
	if err != nil && w.began {
		a.Logger.Error("backup_failed", "error", err)
		panic(http.ErrAbortHandler) // Breaking the connection tells the caller that the backup is not whole.
	}
	return nil, err
}

// watch serves a node's long poll for changes.
func (a *API) watch(c *call) (any, error) {
	cursor := decode[fleet.Cursor](c, maxBodySize)
	state, err := queryIfValid(c, func(ctx context.Context) (fleet.State, error) { return a.Plane.Watch(ctx, cursor) })
	// The token may have been revoked during the wait.
	if err == nil && cursor.Wait > 0 {
		if _, ok := a.authorize(c.w, c.Request, control.Node); !ok {
			return nil, nil
		}
	}
	return state, err
}

// report stores a node's report.
func (a *API) report(c *call) (any, error) {
	report := decode[fleet.Report](c, maxBodySize)
	return queryIfValid(c, func(ctx context.Context) (fleet.Receipt, error) {
		return fleet.Receipt{Stored: true}, a.Plane.Report(ctx, c.actor, report)
	})
}
