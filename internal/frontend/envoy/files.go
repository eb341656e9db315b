package envoy

import (
	"context"
	"math"
	"slices"
	"time"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/reuse"
	"github.com/weirhq/weir/internal/frontend/envoyconfig"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// scratch is the reusable space of one request.
type scratch struct {
	// matches has one for each descriptor.
	matches []match
	entries []envoyconfig.Entry
	key     []byte
	step    store.Step
}

type match struct {
	// limit is nil where none applies.
	limit   *envoyconfig.Limit
	entries []envoyconfig.Entry
}

// descriptorStatus is a status and what it points to, in one allocation.
type descriptorStatus struct {
	status rls.RateLimitResponse_DescriptorStatus
	limit  rls.RateLimitResponse_RateLimit
	reset  durationpb.Duration
}

func (s *Service) answerByFiles(
	ctx context.Context,
	request *rls.RateLimitRequest,
	domain *envoyconfig.Domain,
) (*rls.RateLimitResponse, error) {
	x := s.scratch.Get().(*scratch)
	began := time.Now()
	defer s.scratch.Put(x)
	x.match(request, domain)
	x.dropReplaced()
	x.charge(request)
	// While the store is down, only a budget can deny. Any other answer is left to Envoy.
	var outage error
	if len(x.step.Charges) > 0 {
		var budgetDenies bool
		budgetDenies, outage = s.options.Engine.Count(ctx, &x.step, s.options.budgetFailureMode())
		if outage != nil && !budgetDenies {
			return nil, outage
		}
	}

	response := &rls.RateLimitResponse{Statuses: make([]*rls.RateLimitResponse_DescriptorStatus, len(x.matches))}
	statuses := make([]descriptorStatus, len(x.matches))
	charges := x.step.Charges
	for i, m := range x.matches {
		response.Statuses[i] = &statuses[i].status
		statuses[i].status.Code = rls.RateLimitResponse_OK
		switch {
		case m.limit == nil:
		case m.limit.Unlimited:
			statuses[i].status.LimitRemaining = math.MaxUint32
		default:
			statuses[i].fill(m.limit, &charges[0].Outcome)
			if outage == nil {
				s.metrics.of(
					domain.Name,
					m.limit.MetricName(m.entries),
				).add(
					&charges[0],
					m.limit.Shadow,
					s.options.NearLimitRatio,
				)
			}
			charges = charges[1:]
		}
	}
	tightest := s.conclude(response, x.matches)
	if outage != nil && response.OverallCode == rls.RateLimitResponse_OK {
		return nil, outage
	}
	if s.options.OnDecided != nil {
		name := ""
		if tightest != nil {
			name = domain.Label
		}
		s.options.OnDecided(
			ctx,
			name,
			response.OverallCode == rls.RateLimitResponse_OK || s.options.Shadow,
			int64(len(x.step.Charges)),
			time.Since(began),
		)
	}
	if s.options.ResponseHeaders && tightest != nil {
		response.ResponseHeadersToAdd = s.options.headers(tightest)
	}
	if s.options.DynamicMetadata {
		return response, addMetadata(response, request, x.matches, func(string) bool { return false })
	}
	return response, nil
}

func (x *scratch) match(request *rls.RateLimitRequest, domain *envoyconfig.Domain) {
	x.matches = x.matches[:0]
	x.entries = x.entries[:0]
	for _, d := range request.Descriptors {
		from := len(x.entries)
		for _, e := range d.Entries {
			x.entries = append(x.entries, envoyconfig.Entry{Key: e.Key, Value: e.Value})
		}
		m := match{entries: x.entries[from:]}
		if domain != nil && d.Limit != nil {
			m.limit = domain.NewLimit(d.Limit.RequestsPerUnit, envoyconfig.Unit(d.Limit.Unit.String()))
		} else if domain != nil {
			m.limit = domain.Match(m.entries)
		}
		x.matches = append(x.matches, m)
	}
}

// dropReplaced lets a limit in shadow replace only others in shadow, since trying
// one out must not switch an enforced one off.
func (x *scratch) dropReplaced() {
	if !slices.ContainsFunc(x.matches, func(m match) bool { return m.limit != nil && m.limit.Replaces != nil }) {
		return
	}
	byEnforced := map[string]bool{}
	for _, m := range x.matches {
		if m.limit != nil {
			for _, name := range m.limit.Replaces {
				byEnforced[name] = byEnforced[name] || !m.limit.Shadow
			}
		}
	}
	for i, m := range x.matches {
		if m.limit != nil && !m.limit.Unlimited {
			if enforced, named := byEnforced[m.limit.Name]; enforced || named && m.limit.Shadow {
				x.matches[i].limit = nil
			}
		}
	}
}

// charge charges first, as envoyproxy/ratelimit does: hits that are denied count too.
func (x *scratch) charge(request *rls.RateLimitRequest) {
	x.step.Charges = x.step.Charges[:0]
	for i, m := range x.matches {
		if m.limit == nil || m.limit.Unlimited {
			continue
		}
		c := reuse.Next(&x.step.Charges)
		c.Table, c.Rule, c.Cost, c.Mode = m.limit.Table, &m.limit.Rule, hitsOf(
			request,
			request.Descriptors[i],
		), store.Force
		x.key = m.limit.AppendKey(x.key[:0], m.entries)
		c.Key.Set(x.key)
		if request.Descriptors[i].IsNegativeHits {
			c.Mode = store.Refund
		}
	}
}

func hitsOf(request *rls.RateLimitRequest, d *common.RateLimitDescriptor) int64 {
	if d.HitsAddend != nil {
		return int64(min(d.HitsAddend.Value, algorithm.MaxAmount))
	}
	return int64(max(request.HitsAddend, 1))
}

func (d *descriptorStatus) fill(l *envoyconfig.Limit, outcome *store.Outcome) {
	d.limit.Name, d.limit.RequestsPerUnit, d.limit.Unit = l.Name, l.PerUnit, unitCode(l.Unit)
	d.reset.Seconds = wire.Seconds(time.Duration(outcome.Reset) * time.Microsecond)
	d.status.CurrentLimit, d.status.DurationUntilReset, d.status.LimitRemaining = &d.limit, &d.reset, uint32(
		outcome.Remaining,
	)
	if outcome.Wait != 0 && !l.Shadow {
		d.status.Code = rls.RateLimitResponse_OVER_LIMIT
	}
}

// conclude sets the overall code, and returns the status for the headers: the
// last that denies, else the first with least left.
func (s *Service) conclude(
	response *rls.RateLimitResponse,
	matches []match,
) (tightest *rls.RateLimitResponse_DescriptorStatus) {
	var denied bool
	var quotas, spentQuotas int
	for i, status := range response.Statuses {
		l := matches[i].limit
		over := status.Code == rls.RateLimitResponse_OVER_LIMIT
		if l != nil && l.Unlimited {
			continue
		}
		isQuota := s.options.Quota || l != nil && l.Quota
		if l != nil && (tightest == nil || status.LimitRemaining < tightest.LimitRemaining || over && !isQuota) {
			tightest = status
		}
		denied = denied || over && !isQuota
		if isQuota {
			quotas++
			if over {
				spentQuotas++
			}
		}
	}
	response.OverallCode = rls.RateLimitResponse_OK
	if denied || quotas > 0 && spentQuotas == quotas {
		response.OverallCode = rls.RateLimitResponse_OVER_LIMIT
	}
	return tightest
}
