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
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	// requestsToFill is about how many requests exhaust a large limit. Their cost is raised to
	// match.
	requestsToFill = 40
	// minFloodRate and maxFloodRate bound the flood, in requests per second.
	minFloodRate = 60
	maxFloodRate = 600
	// maxBurst bounds the requests in a burst.
	maxBurst = 150
	// maxQuietRate bounds the quiet caller, in requests per second.
	maxQuietRate = 10

	// quietCaller and floodCaller are the numbers from which those callers' attribute values are
	// made. Attributes that vary within the flood use the numbers after them.
	quietCaller = 1
	floodCaller = 2

	// tenantAttribute is the attribute that the hot tenant's requests share.
	tenantAttribute = "tenant"
)

// traffic makes up the requests that flood one counter of a limit. The whole policy applies to
// them.
type traffic struct {
	policy *policy.Policy
	limit  *policy.Limit
	// fixed lists the attributes that have the same value in every request of the flood. Nil means
	// all attributes.
	fixed []string
	// cost is the cost of each request, in the smallest parts of the limit's unit.
	cost int64
	// target is the drilled limit as it applies to the flood. shared lists every enforced limit
	// that counts the whole flood in a single counter.
	target policy.Applied
	shared []policy.Applied
}

// request returns the nth request of the flood, or the quiet caller's request.
func (t *traffic) request(n int, quiet bool) decision.Request {
	r := decision.Request{Attributes: t.policy.Sample(t.limit, quiet, func(attribute string) int {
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
	r := t.request(n, quiet)
	if err := t.policy.Evaluate(&e, r.Attributes, r.Costs, time.Now().UnixMicro()); err != nil {
		return nil
	}
	return slices.DeleteFunc(e.Applied, func(a policy.Applied) bool { return a.Limit.Shadow })
}

// planTraffic returns the traffic that drills l in the given script. Its error explains why l
// cannot be drilled.
func planTraffic(p *policy.Policy, l *policy.Limit, s script) (*traffic, error) {
	if l.Shadow {
		return nil, errors.New("it is in shadow, so it denies nothing")
	}
	t := &traffic{policy: p, limit: l, cost: 1, fixed: append([]string{}, p.Per(l)...)}
	first := t.applied(0, false)
	i := slices.IndexFunc(first, func(a policy.Applied) bool { return a.Limit == l })
	if i < 0 {
		return nil, errors.New("no request could be made up for it: " +
			"it is not in force, matches a secret, or other rules take its requests")
	}
	t.target = first[i]
	if allowance(&t.target) == 0 {
		return nil, errors.New("it admits nothing")
	}
	// The hot tenant's flood comes from many users. In a policy with no tenants, it is one caller.
	if s.neighbour && p.Reads(tenantAttribute) {
		t.fixed = append(t.fixed, tenantAttribute)
	} else if s.neighbour {
		t.fixed = nil
	}
	// A counter is shared by the flood if two different requests of the flood both use it.
	first = t.applied(0, false)
	second := t.applied(1, false)
	for _, a := range first {
		isSameCounter := func(b policy.Applied) bool { return a.Limit == b.Limit && bytes.Equal(a.Key, b.Key) }
		if slices.ContainsFunc(second, isSameCounter) {
			t.shared = append(t.shared, a)
		}
	}
	t.cost = t.fittingCost(slices.Concat(first, t.applied(0, true)))
	return t, nil
}

// fittingCost returns a cost per request that is high enough to exhaust the drilled limit quickly,
// but low enough for every limit in all to admit a single request.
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

// rulesOf returns the rules that a caller can spend from: its guarantee first, if it has one, and
// then the limit's own rule.
func rulesOf(a *policy.Applied) []*algorithm.Rule {
	if a.Own != nil {
		return []*algorithm.Rule{&a.Own.Rule, a.Rule()}
	}
	return []*algorithm.Rule{a.Rule()}
}

// capacity returns how much an unused counter admits at once.
func capacity(r *algorithm.Rule) float64 {
	switch {
	case r.Closed:
		return 0
	case r.Kind == algorithm.LeakyBucket:
		return 1 + r.PerSecond()*float64(r.Period)/1e6
	}
	return float64(r.Limit)
}

// allowance returns how much a caller can spend at once, over all the rules of a limit.
func allowance(a *policy.Applied) (sum float64) {
	for _, r := range rulesOf(a) {
		sum += capacity(r)
	}
	return sum
}

// perSecond returns the rate at which a rule refills. It is 0 for permits, since the drill never
// releases them.
func perSecond(r *algorithm.Rule) float64 {
	if r.Kind == algorithm.Permits {
		return 0
	}
	return r.PerSecond()
}

// refill returns how much a caller regains per second, over all the rules of a limit.
func refill(a *policy.Applied) (sum float64) {
	for _, r := range rulesOf(a) {
		sum += perSecond(r)
	}
	return sum
}

// costFor returns what each request charges to the limit a.
func (t *traffic) costFor(a *policy.Applied) float64 {
	if a.Limit.Unit == t.limit.Unit && a.Quota.Rule.Kind != algorithm.Permits {
		return float64(t.cost)
	}
	return float64(a.Cost)
}

// schedule returns a script's calls in the order in which they are due. The flood asks for several
// times the limit. The quiet caller asks for a fraction of what each of its limits allows.
func (t *traffic) schedule(s script) (calls []*call) {
	add := func(count float64, from, until time.Duration, quiet bool) {
		for n := range int(count) {
			due := from + (until-from)*time.Duration(n)/time.Duration(count)
			calls = append(calls, &call{due: due, quiet: quiet, request: t.request(len(calls), quiet)})
		}
	}
	cost := t.costFor(&t.target)
	span := s.duration.Seconds()
	if s.burst {
		add(min(3*math.Ceil(allowance(&t.target)/cost), maxBurst), 0, 0, false)
	}
	rate := (3*refill(&t.target) + 2*allowance(&t.target)) / cost
	add(span*min(max(rate, minFloodRate), maxFloodRate), 0, s.duration, false)
	if s.neighbour {
		count := maxQuietRate * span
		for _, a := range t.applied(0, true) {
			own := rulesOf(&a)[0]
			count = min(count, (capacity(own)+perSecond(own)*span)/4/t.costFor(&a))
		}
		// The quiet caller starts late, once the flood has had its effect.
		add(max(count, 1), s.duration/4, s.duration, true)
	}
	slices.SortStableFunc(calls, func(a, b *call) int { return cmp.Compare(a.due, b.due) })
	return calls
}
