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
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/tools/logfile"
)

const (
	// maxGathered requests are held for a suggestion, since each rate that it tries goes over them again.
	maxGathered = 20_000_000
	// usualShare of the requests must have an attribute for it to be chosen as what tells callers apart.
	usualShare = 0.9
)

// traffic is the logs' requests, as far as one limit cares.
type traffic struct {
	times   []int64
	callers *callers
	unit    string
	// costs is nil while each is one request, and else has a negative one for a request with no such cost.
	costs    []amount.Decimal
	decimals int
	// peak is the count of the busiest second, and inSecond that of the latest.
	peak, inSecond int64
	skipped        int64
	warnings       []string
}

// callers numbers the keys that a limit with that per would have.
type callers struct {
	per     []string
	policy  *policy.Policy
	numbers map[store.Key]uint32
	// ofRequest has each request's, and whole counts those that had all of per.
	ofRequest []uint32
	whole     int
}

func (c *callers) add(e *policy.Evaluation, attributes []string) {
	_ = c.policy.Evaluate(e, attributes, nil, 0) // they have been checked
	var key store.Key
	key.Set(e.Applied[0].Key)
	number, known := c.numbers[key]
	if !known {
		number = uint32(len(c.numbers))
		c.numbers[key] = number
	}
	c.ofRequest = append(c.ofRequest, number)
	if !slices.ContainsFunc(c.per, func(name string) bool { return c.policy.Value(e, name) == "" }) {
		c.whole++
	}
}

func gather(ctx context.Context, w Wish, logs []Log) (*traffic, error) {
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
		p, err := policy.Parse([]byte("limits: [{name: per-caller, rate: 1/s, per: " + perInYAML(per) + "}]"))
		if err != nil {
			return nil, fmt.Errorf("--per: %w", err)
		}
		all = append(all, &callers{per: per, policy: p, numbers: map[store.Key]uint32{}})
		policies = append(policies, p)
	}
	s := newSchema(w.Costs, policies...)
	skips := newTally(policies[0])
	var request engine.Request
	var evaluation policy.Evaluation
	err := w.each(ctx, s, logs, skips.skip, func(log string, e *logfile.Entry) error {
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
	t.skipped, t.warnings = skips.totals.Skipped, append([]string{}, s.gaps()...)
	if err != nil {
		return nil, err
	}
	if t.skipped > 0 {
		first := skips.totals.SkippedLines[0]
		t.warnings = append(
			t.warnings,
			fmt.Sprintf(
				"%d lines were skipped; %s: line %d: %s",
				t.skipped,
				policy.Printable(first.File),
				first.Line,
				first.Reason,
			),
		)
	}
	return t, t.choose(w, all)
}

func (t *traffic) add(at int64, costs []amount.Cost) {
	if n := len(t.times); n > 0 && t.times[n-1]/1e6 != at/1e6 {
		t.inSecond = 0
	}
	t.times, t.inSecond, t.peak = append(t.times, at), t.inSecond+1, max(t.peak, t.inSecond+1)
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

func (t *traffic) choose(w Wish, all []*callers) error {
	if len(t.times) == 0 {
		return errors.New(strings.Join(append([]string{"the logs have no request"}, t.warnings...), "; "))
	}
	if !slices.ContainsFunc(t.costs, func(cost amount.Decimal) bool { return cost.Digits >= 0 }) && t.costs != nil {
		return fmt.Errorf("no line has a cost in %s", policy.Printable(t.unit))
	}
	if i := slices.IndexFunc(
		all,
		func(c *callers) bool { return float64(c.whole) >= usualShare*float64(len(t.times)) },
	); i >= 0 {
		t.callers = all[i]
		return nil
	}
	t.callers = slices.MaxFunc(all, func(a, b *callers) int { return cmp.Compare(a.whole, b.whole) })
	switch {
	case t.callers.whole > 0:
		t.warnings = append(
			t.warnings,
			fmt.Sprintf(
				"only %s of the requests have %s; the others are counted by their ip, or else together",
				share(int64(t.callers.whole), int64(len(t.times))),
				listSome(t.callers.per),
			),
		)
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

// run does with one rule what an engine would, without matching each request again.
func (t *traffic) run(rule *algorithm.Rule) (denied, deniedCallers int64) {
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
			continue // no limit applies, or the line is one that a replay skips
		}
		rule.Advance(&counters[caller], now)
		if rule.Wait(&counters[caller], now, parts) == 0 {
			rule.Take(&counters[caller], now, parts, 0)
			continue
		}
		denied++
		if !wasDenied[caller] {
			wasDenied[caller] = true
			deniedCallers = deniedCallers + 1
		}
	}
	return denied, deniedCallers
}
