package admin

import (
	"context"
	"net/http"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/limit/policy"
)

func (a *API) routes() []route { return append(a.planeRoutes(), a.nodeRoutes()...) }

func (a *API) planeRoutes() []route {
	p := a.Plane
	return append([]route{
		{"GET /v1/policy", control.Viewer, func(c *call) (any, error) { return p.Show(c.Context(), 0) }},
		{"GET /v1/policy/status", control.Viewer, func(c *call) (any, error) { return p.Status(c.Context()) }},
		{"POST /v1/policy/diff", control.Viewer, a.diff},
		{"POST /v1/policy/validate", control.Viewer, a.validate},
		{"GET /v1/policy/versions", control.Viewer, a.history},
		{"GET /v1/policy/versions/{version}", control.Viewer, a.show},
		{"POST /v1/policy/versions", control.Editor, a.proposing(p.Propose)},
		{"POST /v1/policy/versions/{version}/approve", control.Approver, onVersion(a, p.Approve)},
		{"POST /v1/policy/versions/{version}/reject", control.Approver, onVersion(a, p.Reject)},
		{"POST /v1/policy/versions/{version}/promote", control.Editor, onVersion(a, p.Promote)},
		{"POST /v1/policy/apply", control.Admin, a.proposing(p.Apply)},
		{
			"GET /v1/policy/rollback",
			control.Viewer,
			func(c *call) (any, error) { return p.PreviewRollback(c.Context()) },
		},
		{"POST /v1/policy/rollback", control.Editor, changing(a, p.Rollback)},

		{"GET /v1/exemptions", control.Viewer, a.exemptions},
		{"POST /v1/exemptions", control.Editor, changing(a, p.Exempt)},
		{"POST /v1/exemptions/{id}/approve", control.Approver, a.onExemption(p.ApproveExemption)},
		{"POST /v1/exemptions/{id}/reject", control.Approver, a.onExemption(p.RejectExemption)},
		{"POST /v1/exemptions/{id}/revoke", control.Editor, a.onExemption(p.RevokeExemption)},

		{
			"GET /v1/tables",
			control.Viewer,
			func(c *call) (any, error) { return listed("tables")(p.Tables(c.Context())) },
		},
		{"GET /v1/tables/{table}/rows", control.Viewer, a.rows},
		{"POST /v1/tables/{table}/find", control.Viewer, a.findRow},
		{"POST /v1/tables/{table}/rows", control.Editor, a.editTable},
		{"POST /v1/tables/{table}/import", control.Editor, a.importTable},

		{
			"GET /v1/forces",
			control.Viewer,
			func(c *call) (any, error) { return listed("forces")(p.Forced(c.Context())) },
		},
		{"POST /v1/forces", control.Editor, changing(a, a.force)},

		{
			"GET /v1/tokens",
			control.Admin,
			func(c *call) (any, error) { return listed("tokens")(p.Tokens(c.Context())) },
		},
		{
			"POST /v1/tokens",
			control.Admin,
			changing(a, func(ctx context.Context, actor control.Actor, k NewToken) (control.Token, error) {
				return p.CreateToken(ctx, actor, k.Name, k.Role)
			}),
		},
		{
			"DELETE /v1/tokens/{name}",
			control.Admin,
			func(c *call) (any, error) { return p.RevokeToken(c.Context(), c.actor, c.PathValue("name")) },
		},

		{"GET /v1/usage", control.Viewer, a.usage},
		{"GET /v1/audit", control.Viewer, a.audit},
		{"GET /v1/backup", control.Admin, a.backup},

		{"POST " + fleet.WatchPath, control.Node, a.watch},
		{"POST " + fleet.ReportPath, control.Node, a.report},
	}, a.insightRoutes()...)
}

// NewToken asks for one.
type NewToken struct {
	Name string       `json:"name"`
	Role control.Role `json:"role"`
}

// RowKey asks for a row. It is a body, since a key may be a secret, and URLs are logged.
type RowKey struct {
	Key string `json:"key"`
}

// listed puts a list in an object, which can later gain keys.
func listed(key string) func(any, error) (any, error) {
	return func(list any, err error) (any, error) { return map[string]any{key: list}, err }
}

// changing serves a change that takes only a body.
func changing[In, Out any](a *API, do func(context.Context, control.Actor, In) (Out, error)) func(*call) (any, error) {
	return func(c *call) (any, error) { return change(a, c, maxBodySize, do) }
}

func change[In, Out any](
	a *API,
	c *call,
	most int64,
	do func(context.Context, control.Actor, In) (Out, error),
) (any, error) {
	in := decode[In](c, most)
	if c.err != nil {
		return nil, c.err
	}
	out, err := do(c.Context(), c.actor, in)
	warnings := a.settled(c, err)
	if v, ok := any(&out).(*control.Version); ok {
		v.Warnings = append(v.Warnings, warnings...)
	}
	return out, err
}

func (a *API) proposing(
	do func(context.Context, control.Actor, control.Proposal) (control.Version, error),
) func(*call) (any, error) {
	return func(c *call) (any, error) { return change(a, c, maxPolicyBodySize, do) }
}

func withID[In, Out any](
	a *API,
	name string,
	do func(context.Context, control.Actor, int64, In) (Out, error),
) func(*call) (any, error) {
	return func(c *call) (any, error) {
		id := c.id(name)
		return change(
			a,
			c,
			maxBodySize,
			func(ctx context.Context, actor control.Actor, in In) (Out, error) { return do(ctx, actor, id, in) },
		)
	}
}

func onVersion[In any](
	a *API,
	do func(context.Context, control.Actor, int64, In) (control.Version, error),
) func(*call) (any, error) {
	return withID(a, "version", do)
}

func (a *API) onExemption(
	do func(context.Context, control.Actor, int64, control.Verdict) (control.Exemption, error),
) func(*call) (any, error) {
	return withID(a, "id", do)
}

// unless runs a query only if the call was read without fault.
func unless[Out any](c *call, query func(context.Context) (Out, error)) (any, error) {
	if c.err != nil {
		return nil, c.err
	}
	return query(c.Context())
}

func (a *API) diff(c *call) (any, error) {
	request := decode[control.DiffRequest](c, maxPolicyBodySize)
	return unless(c, func(ctx context.Context) (control.Diff, error) { return a.Plane.Diff(ctx, request) })
}

func (a *API) validate(c *call) (any, error) {
	document := decode[policy.Document](c, maxPolicyBodySize)
	return unless(c, func(ctx context.Context) (control.Check, error) { return a.Plane.Check(ctx, document) })
}

func (a *API) history(c *call) (any, error) {
	c.takes("before", "limit")
	before := c.count("before")
	limit := c.limit()
	return listed(
		"versions",
	)(
		unless(c, func(ctx context.Context) ([]control.Version, error) { return a.Plane.History(ctx, before, limit) }),
	)
}

func (a *API) show(c *call) (any, error) {
	number := c.id("version")
	return unless(c, func(ctx context.Context) (control.Version, error) { return a.Plane.Show(ctx, number) })
}

func (a *API) exemptions(c *call) (any, error) {
	c.takes("all")
	all := c.flag("all")
	return listed(
		"exemptions",
	)(
		unless(c, func(ctx context.Context) ([]control.Exemption, error) { return a.Plane.Exemptions(ctx, all) }),
	)
}

func (a *API) rows(c *call) (any, error) {
	c.takes("after", "limit")
	limit := c.limit()
	return listed("rows")(unless(c, func(ctx context.Context) ([]policy.Row, error) {
		return a.Plane.Rows(ctx, c.PathValue("table"), c.text("after"), limit)
	}))
}

func (a *API) findRow(c *call) (any, error) {
	key := decode[RowKey](c, maxBodySize).Key
	return unless(
		c,
		func(ctx context.Context) (policy.Row, error) { return a.Plane.Row(ctx, c.PathValue("table"), key) },
	)
}

func (a *API) editTable(c *call) (any, error) {
	return change(
		a,
		c,
		maxBodySize,
		func(ctx context.Context, actor control.Actor, edit control.Edit) (control.Edited, error) {
			return a.Plane.EditTable(ctx, actor, c.PathValue("table"), edit)
		},
	)
}

func (a *API) importTable(c *call) (any, error) {
	c.takes("replace", "reason")
	file := control.Import{Replace: c.flag("replace"), Reason: c.text("reason"), CSV: c.body(control.MaxImportSize)}
	done, err := unless(c, func(ctx context.Context) (control.Edited, error) {
		return a.Plane.ImportTable(ctx, c.actor, c.PathValue("table"), file)
	})
	a.settled(c, err)
	return done, err
}

func (a *API) audit(c *call) (any, error) {
	c.takes("actor", "action", "subject", "node", "since", "until", "after", "latest", "limit")
	filter := control.Filter{
		Actor:   c.text("actor"),
		Action:  c.text("action"),
		Subject: c.text("subject"),
		Node:    c.text("node"),
		Since: c.instant(
			"since",
		),
		Until:  c.instant("until"),
		After:  c.count("after"),
		Latest: c.flag("latest"),
		Most:   c.limit(),
	}
	return unless(c, func(ctx context.Context) (control.AuditPage, error) { return a.Plane.Entries(ctx, filter) })
}

func (a *API) usage(c *call) (any, error) {
	c.takes("since", "until", "tenant", "model", "by")
	query := control.UsageQuery{
		Since:  c.instant("since"),
		Until:  c.instant("until"),
		Tenant: c.text("tenant"),
		Model:  c.text("model"),
		By:     c.text("by"),
	}
	return flushed(a, c, func(ctx context.Context) (control.UsageReport, error) { return a.Plane.Usage(ctx, query) })
}

// backupWriter notes whether the answer has begun, after which no problem can be sent.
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
		panic(http.ErrAbortHandler)
	}
	return nil, err
}

func (a *API) watch(c *call) (any, error) {
	cursor := decode[fleet.Cursor](c, maxBodySize)
	state, err := unless(c, func(ctx context.Context) (fleet.State, error) { return a.Plane.Watch(ctx, cursor) })
	// The token may have been revoked during the wait.
	if err == nil && cursor.Wait > 0 && !a.Guard(control.Node)(c.w, c.Request) {
		return nil, nil
	}
	return state, err
}

func (a *API) report(c *call) (any, error) {
	report := decode[fleet.Report](c, maxBodySize)
	return unless(c, func(ctx context.Context) (fleet.Receipt, error) {
		return fleet.Receipt{Stored: true}, a.Plane.Report(ctx, c.actor, report)
	})
}
