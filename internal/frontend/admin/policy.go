package admin

import (
	"context"

	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/limit/policy"
)

// This file has the handlers for versions, exemptions and tables.

func (a *API) enforced(c *call) (any, error) { return a.Plane.Show(c.Context(), 0) }

func (a *API) status(c *call) (any, error) { return a.Plane.Status(c.Context()) }

func (a *API) previewRollback(c *call) (any, error) { return a.Plane.PreviewRollback(c.Context()) }

func (a *API) diff(c *call) (any, error) {
	request := decode[control.DiffRequest](c, maxPolicyBodySize)
	return queryIfValid(c, func(ctx context.Context) (control.Diff, error) { return a.Plane.Diff(ctx, request) })
}

func (a *API) validate(c *call) (any, error) {
	document := decode[policy.Document](c, maxPolicyBodySize)
	return queryIfValid(c, func(ctx context.Context) (control.Check, error) { return a.Plane.Check(ctx, document) })
}

func (a *API) history(c *call) (any, error) {
	c.allowParams("before", "limit")
	before := c.count("before")
	limit := c.limit()
	return listAs("versions")(queryIfValid(c, func(ctx context.Context) ([]control.Version, error) {
		return a.Plane.History(ctx, before, limit)
	}))
}

func (a *API) show(c *call) (any, error) {
	number := c.id("version")
	return queryIfValid(c, func(ctx context.Context) (control.Version, error) { return a.Plane.Show(ctx, number) })
}

func (a *API) exemptions(c *call) (any, error) {
	c.allowParams("all")
	all := c.flag("all")
	return listAs("exemptions")(queryIfValid(c, func(ctx context.Context) ([]control.Exemption, error) {
		return a.Plane.Exemptions(ctx, all)
	}))
}

func (a *API) tables(c *call) (any, error) { return listAs("tables")(a.Plane.Tables(c.Context())) }

func (a *API) rows(c *call) (any, error) {
	c.allowParams("after", "limit")
	limit := c.limit()
	return listAs("rows")(queryIfValid(c, func(ctx context.Context) ([]policy.Row, error) {
		return a.Plane.Rows(ctx, c.PathValue("table"), c.text("after"), limit)
	}))
}

// RowKey is the body of a request to find a row. The key is not in the URL, since it may be a
// secret, and URLs are logged.
type RowKey struct {
	Key string `json:"key"`
}

func (a *API) findRow(c *call) (any, error) {
	key := decode[RowKey](c, maxBodySize).Key
	return queryIfValid(c, func(ctx context.Context) (policy.Row, error) {
		return a.Plane.Row(ctx, c.PathValue("table"), key)
	})
}

func (a *API) editTable(c *call) (any, error) {
	editTable := func(ctx context.Context, actor control.Actor, edit control.Edit) (control.Edited, error) {
		return a.Plane.EditTable(ctx, actor, c.PathValue("table"), edit)
	}
	return runChange(a, c, maxBodySize, editTable)
}

func (a *API) importTable(c *call) (any, error) {
	c.allowParams("replace", "reason")
	file := control.Import{Replace: c.flag("replace"), Reason: c.text("reason"), CSV: c.body(control.MaxImportSize)}
	done, err := queryIfValid(c, func(ctx context.Context) (control.Edited, error) {
		return a.Plane.ImportTable(ctx, c.actor, c.PathValue("table"), file)
	})
	if err == nil {
		done.Warnings = append(done.Warnings, a.awaitOwnNode(c)...)
	}
	return done, err
}
