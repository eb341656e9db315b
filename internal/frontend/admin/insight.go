package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/control/impact"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
)

// insightRoutes are for what the nodes have reported, and what an operator does about it.
func (a *API) insightRoutes() []route {
	return []route{
		{"GET /v1/traffic", control.Viewer, a.traffic},
		{
			"GET /v1/nodes",
			control.Viewer,
			func(c *call) (any, error) { return listed("nodes")(a.Plane.Nodes(c.Context())) },
		},
		{"GET /v1/report", control.Viewer, a.evidence},
		{"POST /v1/denials/search", control.Viewer, a.denials},
		{"GET /v1/denials/{id}", control.Viewer, func(c *call) (any, error) {
			id := c.decisionID()
			return flushed(
				a,
				c,
				func(ctx context.Context) (control.Explained, error) { return a.Plane.Explain(ctx, id) },
			)
		}},
		{"POST /v1/denials/{id}/confirm", control.Viewer, func(c *call) (any, error) {
			id := c.decisionID()
			guess := decode[control.Guess](c, maxBodySize)
			return flushed(
				a,
				c,
				func(ctx context.Context) (control.Explained, error) { return a.Plane.Confirm(ctx, id, guess) },
			)
		}},
		{"POST /v1/denials/{id}/mark", control.Editor, func(c *call) (any, error) {
			id := c.decisionID()
			marking := decode[control.MarkRequest](c, maxBodySize)
			return flushed(a, c, func(ctx context.Context) (control.Explained, error) {
				return a.Plane.MarkDenial(ctx, c.actor, id, marking)
			})
		}},
		{"POST /v1/counters/reset", control.Editor, a.reset},
	}
}

// nodeRoutes need no control plane.
func (a *API) nodeRoutes() []route {
	return append([]route{
		{
			"GET /v1/whoami",
			control.Viewer,
			func(c *call) (any, error) { return Caller{c.actor.Name, c.actor.Role, a.Node, a.Absent}, nil },
		},
		{"POST /v1/explain", control.Viewer, func(c *call) (any, error) {
			q := decode[engine.Question](c, maxBodySize)
			return unless(c, func(ctx context.Context) (engine.Explanation, error) {
				x, err := a.Engine.Explain(ctx, a.Node, q)
				return x, refusedIfInvalid(err)
			})
		}},
	}, a.gatewayRoutes()...)
}

// Caller is whose token a call has, and which node it has reached.
type Caller struct {
	Name string       `json:"name"`
	Role control.Role `json:"role"`
	Node string       `json:"node"`
	// NoControlPlane says why the node has only its own routes.
	NoControlPlane string `json:"no_control_plane,omitempty"`
}

func refusedIfInvalid(err error) error {
	if errors.As(err, new(engine.InvalidError)) {
		return &control.Refusal{Status: http.StatusBadRequest, Detail: err.Error()}
	}
	return err
}

func (c *call) decisionID() engine.ID {
	id, err := engine.ParseID(c.PathValue("id"))
	if err != nil {
		c.refuse(http.StatusBadRequest, "%v", err)
	}
	return id
}

func (c *call) span(name string) (span time.Duration) {
	if text := c.text(name); text != "" {
		var err error
		span, err = policy.ParseSpan(text)
		if err != nil {
			c.refuse(http.StatusBadRequest, "%s must be a length of time like 15min, 6h or 7d", name)
		}
	}
	return span
}

// flushed is unless, after the plane has been brought up to date with this node.
func flushed[Out any](a *API, c *call, query func(context.Context) (Out, error)) (any, error) {
	if c.err == nil && a.Flush != nil {
		within, cancel := context.WithTimeout(c.Context(), ownNodeTime)
		defer cancel()
		a.Flush(within)
	}
	return unless(c, query)
}

func (a *API) traffic(c *call) (any, error) {
	c.takes("last")
	span := cmp.Or(c.span("last"), 15*time.Minute)
	return unless(c, func(ctx context.Context) (control.Traffic, error) { return a.Plane.Traffic(ctx, span) })
}

func (a *API) denials(c *call) (any, error) {
	q := decode[control.DenialQuery](c, maxBodySize)
	return flushed(a, c, func(ctx context.Context) (control.DenialPage, error) { return a.Plane.Denials(ctx, q) })
}

func (a *API) evidence(c *call) (any, error) {
	c.takes("version", "window", "format")
	version := c.count("version")
	window := c.span("window")
	format := cmp.Or(c.text("format"), "json")
	if format != "json" && format != "csv" {
		c.refuse(http.StatusBadRequest, "format must be json or csv")
	}
	answer, err := flushed(
		a,
		c,
		func(ctx context.Context) (impact.Report, error) { return a.Plane.Evidence(ctx, version, window) },
	)
	if err != nil || format == "json" {
		return answer, err
	}
	c.w.Header().Set("Content-Type", "text/csv; charset=utf-8")
	c.w.Header().Set("Cache-Control", "no-store")
	_ = new(answer.(impact.Report)).WriteCSV(c.w) // a caller that has gone needs no answer
	return nil, nil
}

// ResetRequest names a counter by a denial that it gave, or by its limit and a request that it applies to.
// A denial that has no record needs the attributes of its key.
type ResetRequest struct {
	Denial     engine.ID         `json:"denial,omitzero"`
	Limit      string            `json:"limit,omitempty"`
	Attributes map[string]string `json:"attributes,omitempty"`
	Reason     string            `json:"reason"`
}

// ResetReceipt names the counter that nodes have been told to empty.
type ResetReceipt struct {
	Limit    string   `json:"limit"`
	Key      string   `json:"key"`
	Warnings []string `json:"warnings,omitempty"`
}

func (a *API) reset(c *call) (any, error) {
	r := decode[ResetRequest](c, maxBodySize)
	if r.Denial == (engine.ID{}) && r.Limit == "" {
		c.refuse(http.StatusBadRequest, "name a denial, or a limit and attributes")
	}
	return flushed(a, c, func(ctx context.Context) (receipt ResetReceipt, err error) {
		counter, err := a.counterOf(ctx, r)
		if err != nil {
			return receipt, refusedIfInvalid(err)
		}
		order, err := a.Plane.Reset(ctx, c.actor, counter, r.Denial, r.Reason)
		receipt = (ResetReceipt{Limit: counter.Limit, Key: counter.Key})
		if err == nil && a.Engine.Reset(ctx, order.ID, counter) != nil {
			receipt.Warnings = []string{
				"this node's store did not answer; nodes go on trying for " + policy.SpanWords(engine.ResetLife),
			}
		}
		return receipt, err
	})
}

func (a *API) counterOf(ctx context.Context, r ResetRequest) (engine.Counter, error) {
	conflict := func(format string, args ...any) (engine.Counter, error) {
		return engine.Counter{}, &control.Refusal{Status: http.StatusConflict, Detail: fmt.Sprintf(format, args...)}
	}
	if r.Denial == (engine.ID{}) {
		counter, err := a.Engine.CounterOf(r.Limit, engine.Question{Attributes: r.Attributes})
		if err == nil && counter.Lacks != nil {
			err = engine.InvalidError{
				Cause: fmt.Errorf(
					"that limit counts by %s, which is not given; for the counter of requests that lack it, give it as empty",
					strings.Join(counter.Lacks, " and "),
				),
			}
		}
		return counter, err
	}
	x, err := a.Plane.Confirmed(ctx, r.Denial, r.Attributes)
	if err != nil {
		return engine.Counter{}, err
	}
	i := slices.IndexFunc(x.Limits, func(v engine.Verdict) bool { return v.Name == cmp.Or(r.Limit, x.Limit) })
	switch {
	case r.Limit == "" && x.Reason != engine.LimitExceeded:
		return conflict("that request was denied as %s, which no counter has caused", x.Reason)
	case x.FromID && r.Limit != "" && r.Limit != x.Limit,
		!x.FromID && (i < 0 || x.Like != (engine.ID{}) && x.Limits[i].Name != x.Limit):
		return conflict("that denial's record has no counter of the limit %.64q", r.Limit)
	case x.FromID && x.Key == "":
		return conflict(
			"that denial has no record, so name its key too, like %s=VALUE",
			strings.Join(x.KeyedBy, "=VALUE "),
		)
	}
	var counter engine.Counter
	key := x.Key
	if x.FromID {
		attributes := map[string]string{}
		maps.Copy(attributes, r.Attributes)
		maps.Copy(attributes, x.Attributes)
		counter, err = a.Engine.CounterNamed(x.Limit, attributes)
	} else {
		key = x.Limits[i].Key
		counter, err = a.Engine.CounterOf(
			x.Limits[i].Name,
			engine.Question{Attributes: x.Attributes, LoosePath: x.LoosePath},
		)
	}
	if err == nil && counter.Key != key {
		return conflict(
			"that denial was for %.200s, and on this node the same request now counts as %.200s; name the limit and the attributes",
			key,
			counter.Key,
		)
	}
	return counter, err
}
