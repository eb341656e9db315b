package drill

import (
	"bytes"
	"cmp"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	// A large limit is filled by about this many requests of a larger cost.
	requestsToFill = 40
	// Bounds of the flood, in requests a second, and of the requests that come at once.
	leastRate, mostRate = 60, 600
	mostAtOnce          = 150
	mostQuietRate       = 10

	// Numbers of callers. Those of the flood's many come after them.
	quietCaller, floodCaller = 1, 2
	tenant                   = "tenant"
)

// traffic floods one counter of a limit, under the whole policy.
type traffic struct {
	policy *policy.Policy
	limit  *policy.Limit
	// fixed has the attributes that all of the flood shares, or is nil for every one.
	fixed []string
	// cost is in the smallest parts of the limit's unit.
	cost int64
	// target is the limit as it applies to the flood. shared has each enforced limit
	// that counts all of the flood in one counter.
	target policy.Applied
	shared []policy.Applied
}

func (t *traffic) request(n int, quiet bool) engine.Request {
	r := engine.Request{Attributes: t.policy.Sample(t.limit, quiet, func(attribute string) int {
		switch {
		case quiet:
			return quietCaller
		case t.fixed == nil || slices.Contains(t.fixed, attribute):
			return floodCaller
		}
		return floodCaller + 1 + n
	})}
	r.Costs = []amount.Cost{{Unit: t.limit.Unit, Amount: amount.Decimal{Digits: t.cost, Decimals: t.limit.Decimals}}}
	return r
}

// applied lists the enforced limits that apply to a request.
func (t *traffic) applied(n int, quiet bool) []policy.Applied {
	var e policy.Evaluation
	if r := t.request(n, quiet); t.policy.Evaluate(&e, r.Attributes, r.Costs, time.Now().UnixMicro()) != nil {
		return nil
	}
	return slices.DeleteFunc(e.Applied, func(a policy.Applied) bool { return a.Limit.Shadow })
}

// planTraffic says why it cannot, if so.
func planTraffic(p *policy.Policy, l *policy.Limit, s script) (*traffic, error) {
	if l.Shadow {
		return nil, errors.New("it is in shadow, so it denies nothing")
	}
	t := &traffic{policy: p, limit: l, cost: 1, fixed: append([]string{}, p.Per(l)...)}
	first := t.applied(0, false)
	i := slices.IndexFunc(first, func(a policy.Applied) bool { return a.Limit == l })
	if i < 0 {
		return nil, errors.New(
			"no request could be made up for it: it is not in force, matches a secret, or other rules take its requests",
		)
	}
	t.target = first[i]
	if allowance(&t.target) == 0 {
		return nil, errors.New("it admits nothing")
	}
	// The hot tenant has many users. In a policy with no tenants it is one caller.
	if s.neighbour && p.Reads(tenant) {
		t.fixed = append(t.fixed, tenant)
	} else if s.neighbour {
		t.fixed = nil
	}
	first, second := t.applied(0, false), t.applied(1, false)
	for _, a := range first {
		if slices.ContainsFunc(
			second,
			func(b policy.Applied) bool { return a.Limit == b.Limit && bytes.Equal(a.Key, b.Key) },
		) {
			t.shared = append(t.shared, a)
		}
	}
	t.cost = t.fittingCost(slices.Concat(first, t.applied(0, true)))
	return t, nil
}

// fittingCost is one that a single request of any of the callers can have.
func (t *traffic) fittingCost(all []policy.Applied) int64 {
	unit := int64(math.Pow10(t.limit.Decimals))
	if t.limit.Quota.Rule.Kind == algorithm.Permits {
		return unit
	}
	cost := math.Ceil(max(allowance(&t.target), refill(&t.target)) / requestsToFill)
	for _, a := range all {
		if a.Limit.Unit != t.limit.Unit || a.Quota.Rule.Kind == algorithm.Permits {
			continue
		}
		cost = min(cost, capacity(rulesOf(&a)[0])/2)
		if a.Limit.Emergency != nil && !a.Limit.Emergency.Rule.Closed {
			cost = min(cost, capacity(&a.Limit.Emergency.Rule)/2)
		}
		if a.Floor > 0 {
			cost = min(cost, float64(min(a.Floor, a.Rule().Limit-a.Floor))/2)
		}
	}
	if t.limit.Unit == amount.Requests {
		return max(int64(cost), unit)
	}
	return max(int64(cost), 1)
}

// rulesOf are those that a caller may spend, its guarantee first.
func rulesOf(a *policy.Applied) []*algorithm.Rule {
	if a.Own != nil {
		return []*algorithm.Rule{&a.Own.Rule, a.Rule()}
	}
	return []*algorithm.Rule{a.Rule()}
}

// capacity is what an unused counter admits at once.
func capacity(r *algorithm.Rule) float64 {
	switch {
	case r.Closed:
		return 0
	case r.Kind == algorithm.LeakyBucket:
		return 1 + r.PerSecond()*float64(r.Period)/1e6
	}
	return float64(r.Limit)
}

func allowance(a *policy.Applied) (sum float64) {
	for _, r := range rulesOf(a) {
		sum += capacity(r)
	}
	return sum
}

// perSecond is 0 for permits, since the drill holds those that it gets.
func perSecond(r *algorithm.Rule) float64 {
	if r.Kind == algorithm.Permits {
		return 0
	}
	return r.PerSecond()
}

func refill(a *policy.Applied) (sum float64) {
	for _, r := range rulesOf(a) {
		sum += perSecond(r)
	}
	return sum
}

// costFor is what each request charges that limit.
func (t *traffic) costFor(a *policy.Applied) float64 {
	if a.Limit.Unit == t.limit.Unit && a.Quota.Rule.Kind != algorithm.Permits {
		return float64(t.cost)
	}
	return float64(a.Cost)
}

// schedule lists a script's calls in order. The flood is several times the limit,
// and the quiet caller asks for a fraction of what each of its limits gives.
func (t *traffic) schedule(s script) (calls []*call) {
	add := func(count float64, from, until time.Duration, quiet bool) {
		for n := range int(count) {
			due := from + (until-from)*time.Duration(n)/time.Duration(count)
			calls = append(calls, &call{due: due, quiet: quiet, request: t.request(len(calls), quiet)})
		}
	}
	cost := t.costFor(&t.target)
	span := s.ends.Seconds()
	if s.surge {
		add(min(3*math.Ceil(allowance(&t.target)/cost), mostAtOnce), 0, 0, false)
	}
	add(span*min(max((3*refill(&t.target)+2*allowance(&t.target))/cost, leastRate), mostRate), 0, s.ends, false)
	if s.neighbour {
		count := mostQuietRate * span
		for _, a := range t.applied(0, true) {
			own := rulesOf(&a)[0]
			count = min(count, (capacity(own)+perSecond(own)*span)/4/t.costFor(&a))
		}
		// It comes once the flood has had its effect.
		add(max(count, 1), s.ends/4, s.ends, true)
	}
	slices.SortStableFunc(calls, func(a, b *call) int { return cmp.Compare(a.due, b.due) })
	return calls
}
