package admin

import (
	"cmp"
	"context"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
)

// ResetRequest is the body of a request to reset a counter. It names the counter by a denial that
// the counter caused, or by a limit and the attributes of a request that the limit applies to. A
// denial that has no record needs the attributes of its key too.
type ResetRequest struct {
	Denial     decision.ID       `json:"denial,omitzero"`
	Limit      string            `json:"limit,omitempty"`
	Attributes map[string]string `json:"attributes,omitempty"`
	Reason     string            `json:"reason"`
}

// ResetReceipt is the response to a ResetRequest. It names the counter that nodes have been told to
// empty.
type ResetReceipt struct {
	Limit    string   `json:"limit"`
	Key      string   `json:"key"`
	Warnings []string `json:"warnings,omitempty"`
}

func (a *API) reset(c *call) (any, error) {
	r := decode[ResetRequest](c, maxBodySize)
	if r.Denial == (decision.ID{}) && r.Limit == "" {
		c.refuse(http.StatusBadRequest, "name a denial, or a limit and attributes")
	}
	return queryAfterFlush(a, c, func(ctx context.Context) (receipt ResetReceipt, err error) {
		counter, err := a.counterOf(ctx, r)
		if err != nil {
			return receipt, badRequestIfInvalid(err)
		}
		order, err := a.Plane.Reset(ctx, c.actor, counter, r.Denial, r.Reason)
		if err != nil {
			return receipt, err
		}
		receipt = ResetReceipt{Limit: counter.Limit, Key: counter.Key}
		if err := a.Engine.Reset(ctx, order.ID, counter); err != nil {
			life := policy.SpanWords(decision.ResetLife)
			receipt.Warnings = []string{"this node's store did not answer; nodes go on trying for " + life}
		}
		return receipt, nil
	})
}

// counterOf returns the counter that a request names.
func (a *API) counterOf(ctx context.Context, r ResetRequest) (decision.Counter, error) {
	if r.Denial != (decision.ID{}) {
		x, err := a.Plane.Confirmed(ctx, r.Denial, r.Attributes)
		if err != nil {
			return decision.Counter{}, err
		}
		return a.counterOfDenial(&x, r)
	}
	counter, err := a.Engine.CounterOf(r.Limit, decision.Question{Attributes: r.Attributes})
	if err == nil && counter.Lacks != nil {
		const format = "that limit counts by %s, which is not given; " +
			"for the counter of requests that lack it, give it as empty"
		err = problemf(http.StatusBadRequest, format, strings.Join(counter.Lacks, " and "))
	}
	return counter, err
}

// counterOfDenial returns the counter that caused the denial x, or the counter of the limit that
// the request names. It refuses if the policy has since changed so that the key would differ.
func (a *API) counterOfDenial(x *control.Explained, r ResetRequest) (counter decision.Counter, err error) {
	limit := cmp.Or(r.Limit, x.Limit)
	i := slices.IndexFunc(x.Limits, func(v decision.Verdict) bool { return v.Name == limit })
	// An ID, or a record that is shared with other denials, tells only the key of the deciding
	// limit.
	onlyDecidingLimit := x.FromID || x.Like != (decision.ID{})
	switch {
	case r.Limit == "" && x.Reason != decision.LimitExceeded:
		const format = "that request was denied as %s, which no counter has caused"
		return decision.Counter{}, problemf(http.StatusConflict, format, x.Reason)
	case onlyDecidingLimit && limit != x.Limit, !x.FromID && i < 0:
		const format = "that denial's record has no counter of the limit %.64q"
		return decision.Counter{}, problemf(http.StatusConflict, format, r.Limit)
	case x.FromID && x.Key == "":
		example := strings.Join(x.KeyedBy, "=VALUE ")
		const format = "that denial has no record, so name its key too, like %s=VALUE"
		return decision.Counter{}, problemf(http.StatusConflict, format, example)
	}
	key := x.Key
	if x.FromID {
		attributes := map[string]string{}
		maps.Copy(attributes, r.Attributes)
		maps.Copy(attributes, x.Attributes)
		counter, err = a.Engine.CounterNamed(limit, attributes)
	} else {
		key = x.Limits[i].Key
		counter, err = a.Engine.CounterOf(limit, decision.Question{Attributes: x.Attributes, LoosePath: x.LoosePath})
	}
	if err == nil && counter.Key != key {
		const format = "that denial was for %.200s, and on this node the same request now counts as %.200s; " +
			"name the limit and the attributes"
		return decision.Counter{}, problemf(http.StatusConflict, format, key, counter.Key)
	}
	return counter, err
}
