package envoy

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	core "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/frontend/envoyconfig"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/httpattrs"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Entries that say how to charge, and are no attributes.
const (
	// unitKey names the unit of its descriptor's hits.
	unitKey = "weir.unit"
	// recordKey does so too, and marks the hits as already spent.
	recordKey = "weir.record"
)

// errValueTooLong is a denial, since an end user can cause it, and Envoy admits
// a request whose check fails.
var errValueTooLong = errors.New("a part of the request that is limited on is longer than 4 KiB")

func (s *Service) answerByPolicy(ctx context.Context, request *rls.RateLimitRequest) (*rls.RateLimitResponse, error) {
	e := s.options.Engine
	call := e.NewCall()
	defer e.Recycle(call)
	p := e.Plan()
	if err := translate(&call.Request, request, p); errors.Is(err, errValueTooLong) {
		response := &newPolicyAnswer(&engine.Decision{}, len(request.Descriptors)).response
		response.RawBody = []byte(err.Error())
		return response, nil
	} else if err != nil {
		return nil, engine.InvalidError{Cause: err}
	}
	if err := e.Decide(ctx, call); err != nil {
		return nil, err
	}

	d := &call.Decision
	answer := newPolicyAnswer(d, len(request.Descriptors))
	for i := range d.Limits {
		s.metrics.of("", d.Limits[i].Limit.Name).addResult(&d.Limits[i], s.options.NearLimitRatio)
	}
	if !s.options.Shadow && !call.Record {
		s.options.Dialect.Headers(d, answer.addHeader)
	}
	if s.options.DynamicMetadata {
		return &answer.response, addMetadata(&answer.response, request, nil, p.IsSecret)
	}
	return &answer.response, nil
}

// translate makes one request of all the descriptors.
func translate(r *engine.Request, request *rls.RateLimitRequest, p *engine.Plan) error {
	r.Ticket = engine.TicketNever
	r.LoosePath = true
	r.Attributes = append(r.Attributes, "domain", request.Domain)
	for _, d := range request.Descriptors {
		if len(d.Entries) == 0 {
			continue
		}
		if d.IsNegativeHits {
			return errors.New("is_negative_hits needs a domain with an Envoy file")
		}
		unit := amount.Requests
		for _, e := range d.Entries {
			if e.Key == unitKey || e.Key == recordKey {
				unit = e.Value
				r.Record = r.Record || e.Key == recordKey
			} else if err := addAttribute(r, e, p); err != nil {
				return err
			}
		}
		hits := amount.Decimal{Digits: hitsOf(request, d)}
		if unit != amount.Requests {
			hits.Decimals = p.Enforced.Decimals(unit)
		}
		if i := slices.IndexFunc(r.Costs, func(c amount.Cost) bool { return c.Unit == unit }); i < 0 {
			r.Costs = append(r.Costs, amount.Cost{Unit: unit, Amount: hits})
		} else if hits.Digits > r.Costs[i].Amount.Digits {
			r.Costs[i].Amount = hits
		}
	}
	if r.Record {
		// The other descriptors only bring attributes: the request itself was counted when it came.
		r.Costs = slices.DeleteFunc(r.Costs, func(c amount.Cost) bool { return c.Unit == amount.Requests })
	}
	return nil
}

// addAttribute leaves out what the policy does not read, so that descriptors may
// differ in a key such as generic_key.
func addAttribute(r *engine.Request, e *common.RateLimitDescriptor_Entry, p *engine.Plan) error {
	name := e.Key
	value := e.Value
	switch name {
	case "remote_address":
		name = "ip"
	case "host":
		value = httpattrs.HostName(value)
	case "path":
		value, _, _ = strings.Cut(value, "?")
	}
	if !p.Reads(name) {
		return nil
	}
	if len(value) > policy.MaxValueSize {
		return errValueTooLong
	}
	for i := 0; i < len(r.Attributes); i += 2 {
		if r.Attributes[i] != name {
			continue
		}
		if r.Attributes[i+1] != value {
			return fmt.Errorf("attribute %.64q is given two values", name)
		}
		return nil
	}
	r.Attributes = append(r.Attributes, name, value)
	return nil
}

// policyAnswer is a response and all that it usually points to, in one allocation.
type policyAnswer struct {
	response rls.RateLimitResponse
	descriptorStatus
	statuses [3]*rls.RateLimitResponse_DescriptorStatus
	headers  [3]core.HeaderValue
	listed   [3]*core.HeaderValue
}

func newPolicyAnswer(d *engine.Decision, descriptors int) *policyAnswer {
	a := new(policyAnswer)
	a.status.Code = rls.RateLimitResponse_OK
	if !d.Allowed {
		a.status.Code = rls.RateLimitResponse_OVER_LIMIT
	}
	a.response.OverallCode = a.status.Code
	a.response.Statuses = a.statuses[:0]
	a.response.ResponseHeadersToAdd = a.listed[:0]
	for range descriptors {
		a.response.Statuses = append(a.response.Statuses, &a.status)
	}
	if l := d.Deciding; l != nil {
		quota, remaining := wire.PerPeriod(l)
		a.status.LimitRemaining, a.status.DurationUntilReset, a.reset.Seconds = uint32(
			min(remaining, math.MaxUint32),
		), &a.reset, wire.SecondsToMore(
			l,
		)
		if unit := envoyconfig.UnitOf(time.Duration(l.Quota.Rate.Period) * time.Microsecond); unit != "" {
			a.limit.Name, a.limit.RequestsPerUnit, a.limit.Unit = l.Limit.Name, uint32(
				min(quota, math.MaxUint32),
			), unitCode(
				unit,
			)
			a.status.CurrentLimit = &a.limit
		}
	}
	return a
}

func (a *policyAnswer) addHeader(name, value string) {
	var h *core.HeaderValue
	if n := len(a.response.ResponseHeadersToAdd); n < len(a.headers) {
		h = &a.headers[n]
	} else {
		h = new(core.HeaderValue)
	}
	h.Key = name
	h.Value = value
	a.response.ResponseHeadersToAdd = append(a.response.ResponseHeadersToAdd, h)
}
