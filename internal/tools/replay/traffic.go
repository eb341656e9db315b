package replay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/tools/logfile"
)

const (
	// maxGathered bounds the requests that Suggest holds in memory, to go over them for each rate.
	maxGathered = 20_000_000
	// usualShare is the fraction of requests that must have an attribute for Suggest to prefer it
	// as the caller's identity.
	usualShare = 0.9
)

// traffic holds the time, the caller and the cost of every request, which is all that is needed to
// simulate one limit.
type traffic struct {
	times   []int64
	callers *callers
	unit    string
	// costs is nil as long as every request costs 1. Otherwise it has each request's cost, which is
	// negative for a request with no cost in the unit.
	costs    []amount.Decimal
	decimals int
	// peak counts the requests in the busiest second, and inSecond those in the latest second.
	peak, inSecond int64
	skipped        int64
	warnings       []string
}

// callers assigns a number to each distinct caller, where the attributes in per identify a caller.
type callers struct {
	per     []string
	policy  *policy.Policy
	numbers map[store.Key]uint32
	// ofRequest lists the caller's number for each request.
	ofRequest []uint32
	// complete counts the requests that had every attribute in per.
	complete int
}

func (c *callers) add(e *policy.Evaluation, attributes []string) {
	_ = c.policy.Evaluate(e, attributes, nil, 0) // The caller has validated the attributes.
	var key store.Key
	key.Set(e.Applied[0].Key)
	number, known := c.numbers[key]
	if !known {
		number = uint32(len(c.numbers))
		c.numbers[key] = number
	}
	c.ofRequest = append(c.ofRequest, number)
	if !slices.ContainsFunc(c.per, func(name string) bool { return c.policy.Value(e, name) == "" }) {
		c.complete++
	}
}

// gather reads the logs into memory, and chooses the attributes that identify a caller.
func gather(ctx context.Context, w SuggestOptions, logs []Log) (*traffic, error) {
	choices := [][]string{{"user"}, {"tenant"}, {"ip"}}
	t := &traffic{unit: amount.Requests}
	if w.Per != nil {
		choices = [][]string{w.Per}
	}
	if len(w.Costs) > 0 {
		t.unit = w.Costs[0].Unit
	}
	var all []*callers
	var policies []*policy.Policy
	for _, per := range choices {
		p, err := policy.Parse([]byte("limits: [{name: per-caller, rate: 1/s, per: " + yamlList(per) + "}]"))
		if err != nil {
			return nil, fmt.Errorf("--per: %w", err)
		}
		all = append(all, &callers{per: per, policy: p, numbers: map[store.Key]uint32{}})
		policies = append(policies, p)
	}
	s := newSchema(w.Costs, policies...)
	skips := newTally(policies[0])
	var request decision.Request
	var evaluation policy.Evaluation
	err := w.forEachEntry(ctx, s, logs, skips.skip, func(log string, e *logfile.Entry) error {
		if err := cmp.Or(s.fill(&request, e), policy.CheckAttributes(request.Attributes)); err != nil {
			skips.skip(Skip{File: log, Line: e.Line, Kind: Unreadable, Reason: err.Error()})
			return nil
		}
		if len(t.times) == maxGathered {
			return fmt.Errorf("the logs have more than %d requests; give a busy day's", maxGathered)
		}
		for _, c := range all {
			c.add(&evaluation, request.Attributes)
		}
		t.add(e.Time, request.Costs)
		return nil
	})
	t.skipped = skips.totals.Skipped
	t.warnings = append([]string{}, s.samplingWarnings()...)
	if err != nil {
		return nil, err
	}
	if t.skipped > 0 {
		first := skips.totals.SkippedLines[0]
		file := policy.Printable(first.File)
		warning := fmt.Sprintf("%d lines were skipped; %s: line %d: %s", t.skipped, file, first.Line, first.Reason)
		t.warnings = append(t.warnings, warning)
	}
	return t, t.chooseCallers(w, all)
}

func (t *traffic) add(at int64, costs []amount.Cost) {
	if n := len(t.times); n > 0 && t.times[n-1]/1e6 != at/1e6 {
		t.inSecond = 0
	}
	t.times = append(t.times, at)
	t.inSecond++
	t.peak = max(t.peak, t.inSecond)
	one := amount.Decimal{Digits: 1}
	cost := amount.Decimal{Digits: -1}
	if i := slices.IndexFunc(costs, func(c amount.Cost) bool { return c.Unit == t.unit }); i >= 0 {
		cost = costs[i].Amount
	} else if t.unit == amount.Requests {
		cost = one
	}
	if t.costs == nil && cost != one {
		t.costs = slices.Repeat([]amount.Decimal{one}, len(t.times)-1)
	}
	t.decimals = max(t.decimals, cost.Decimals)
	if t.costs != nil {
		t.costs = append(t.costs, cost)
	}
}

// chooseCallers sets t.callers to the first candidate whose attributes nearly all requests have.
// Failing that, it takes the candidate that the most requests have, and adds a warning. It fails if
// the logs lack what w asks for.
func (t *traffic) chooseCallers(w SuggestOptions, all []*callers) error {
	if len(t.times) == 0 {
		return errors.New(strings.Join(append([]string{"the logs have no request"}, t.warnings...), "; "))
	}
	if !slices.ContainsFunc(t.costs, func(cost amount.Decimal) bool { return cost.Digits >= 0 }) && t.costs != nil {
		return fmt.Errorf("no line has a cost in %s", policy.Printable(t.unit))
	}
	isUsual := func(c *callers) bool { return float64(c.complete) >= usualShare*float64(len(t.times)) }
	if i := slices.IndexFunc(all, isUsual); i >= 0 {
		t.callers = all[i]
		return nil
	}
	t.callers = slices.MaxFunc(all, func(a, b *callers) int { return cmp.Compare(a.complete, b.complete) })
	switch {
	case t.callers.complete > 0:
		const format = "only %s of the requests have %s; the others are counted by their ip, or else together"
		percentage := formatShare(int64(t.callers.complete), int64(len(t.times)))
		t.warnings = append(t.warnings, fmt.Sprintf(format, percentage, listSome(t.callers.per)))
	case w.Per != nil:
		return fmt.Errorf("no line has %s", listSome(w.Per))
	case w.Of == OfCallers:
		return errors.New("no line has user, tenant or ip; name what tells callers apart with --per")
	default:
		t.callers.per = []string{}
		t.warnings = append(
			t.warnings,
			"no line has user, tenant or ip, so all requests share one counter; --per names what tells callers apart",
		)
	}
	return nil
}

// simulate returns how many requests and callers the rule would deny. It gives the same result as
// an engine, but does not match each request against a policy again.
func (t *traffic) simulate(rule *algorithm.Rule) (denied, deniedCallers int64) {
	counters := make([]algorithm.Counter, len(t.callers.numbers))
	wasDenied := make([]bool, len(t.callers.numbers))
	for i, now := range t.times {
		caller := t.callers.ofRequest[i]
		cost := amount.Decimal{Digits: 1}
		if t.costs != nil {
			cost = t.costs[i]
		}
		parts, err := cost.In(t.decimals)
		if err != nil {
			continue // The request has no cost in this unit, or a cost for which a replay skips it.
		}
		rule.Advance(&counters[caller], now)
		if rule.Wait(&counters[caller], now, parts) == 0 {
			rule.Take(&counters[caller], now, parts, 0)
			continue
		}
		denied++
		if !wasDenied[caller] {
			wasDenied[caller] = true
			deniedCallers++
		}
	}
	return denied, deniedCallers
}
