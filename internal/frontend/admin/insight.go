package admin

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/control/impact"
	"github.com/weirhq/weir/internal/limit/decision"
)

// This file has the handlers for what nodes have reported, and for explaining a decision.

func (a *API) nodes(c *call) (any, error) { return listAs("nodes")(a.Plane.Nodes(c.Context())) }

func (a *API) traffic(c *call) (any, error) {
	c.allowParams("last")
	span := cmp.Or(c.span("last"), 15*time.Minute)
	return queryIfValid(c, func(ctx context.Context) (control.Traffic, error) { return a.Plane.Traffic(ctx, span) })
}

func (a *API) usage(c *call) (any, error) {
	c.allowParams("since", "until", "tenant", "model", "by")
	q := control.UsageQuery{
		Since:  c.instant("since"),
		Until:  c.instant("until"),
		Tenant: c.text("tenant"),
		Model:  c.text("model"),
		By:     c.text("by"),
	}
	return queryAfterFlush(a, c, func(ctx context.Context) (control.UsageReport, error) {
		return a.Plane.Usage(ctx, q)
	})
}

// evidence serves the report on a version, as JSON or as CSV.
func (a *API) evidence(c *call) (any, error) {
	c.allowParams("version", "window", "format")
	version := c.count("version")
	window := c.span("window")
	format := cmp.Or(c.text("format"), "json")
	if format != "json" && format != "csv" {
		c.refuse(http.StatusBadRequest, "format must be json or csv")
	}
	report, err := queryAfterFlush(a, c, func(ctx context.Context) (impact.Report, error) {
		return a.Plane.Evidence(ctx, version, window)
	})
	if err != nil || format == "json" {
		return report, err
	}
	c.w.Header().Set("Content-Type", "text/csv; charset=utf-8")
	c.w.Header().Set("Cache-Control", "no-store")
	_ = report.WriteCSV(c.w) // A caller that has gone needs no response.
	return nil, nil
}

func (a *API) searchDenials(c *call) (any, error) {
	q := decode[control.DenialQuery](c, maxBodySize)
	return queryAfterFlush(a, c, func(ctx context.Context) (control.DenialPage, error) {
		return a.Plane.Denials(ctx, q)
	})
}

func (a *API) explainDenial(c *call) (any, error) {
	id := c.decisionID()
	return queryAfterFlush(a, c, func(ctx context.Context) (control.Explained, error) {
		return a.Plane.Explain(ctx, id)
	})
}

func (a *API) confirmDenial(c *call) (any, error) {
	id := c.decisionID()
	guess := decode[control.Guess](c, maxBodySize)
	return queryAfterFlush(a, c, func(ctx context.Context) (control.Explained, error) {
		return a.Plane.Confirm(ctx, id, guess)
	})
}

func (a *API) markDenial(c *call) (any, error) {
	id := c.decisionID()
	request := decode[control.MarkRequest](c, maxBodySize)
	return queryAfterFlush(a, c, func(ctx context.Context) (control.Explained, error) {
		return a.Plane.MarkDenial(ctx, c.actor, id, request)
	})
}

// explainNow says what this node would decide for a request, and charges nothing.
func (a *API) explainNow(c *call) (any, error) {
	q := decode[decision.Question](c, maxBodySize)
	return queryIfValid(c, func(ctx context.Context) (decision.Explanation, error) {
		x, err := a.Engine.Explain(ctx, a.Node, q)
		return x, badRequestIfInvalid(err)
	})
}

// badRequestIfInvalid turns the engine's error for an invalid request into a 400 response.
func badRequestIfInvalid(err error) error {
	if errors.As(err, new(decision.InvalidError)) {
		return httperr.New(http.StatusBadRequest, err.Error())
	}
	return err
}
