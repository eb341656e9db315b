package policy

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
)

// Summary describes a limit in words, for people.
type Summary struct {
	Name      string `json:"name"`
	Algorithm string `json:"algorithm"`
	// AppliesTo says which requests the limit counts, and by which attributes.
	AppliesTo string `json:"applies_to"`
	// WorstCase says the most that the limit can admit.
	WorstCase string   `json:"worst_case"`
	Notes     []string `json:"notes,omitempty"`
}

// Summaries describes each limit, in order. The last entry is always the baseline, and says so if
// there is none. now is used to point out expiry times that have passed.
func (p *Policy) Summaries(now time.Time) []Summary {
	var summaries []Summary
	for _, l := range p.Limits {
		summaries = append(summaries, p.summarise(l, now))
	}
	if p.Baseline == nil {
		return append(summaries, Summary{
			Name:      BaselineName,
			Algorithm: "none",
			AppliesTo: "requests that no enforced limit applies to",
			WorstCase: "they are unlimited",
		})
	}
	return append(summaries, p.summarise(p.Baseline, now))
}

func (p *Policy) summarise(l *Limit, now time.Time) Summary {
	s := Summary{
		Name:      l.Name,
		Algorithm: l.Quota.Rule.Kind.String(),
		AppliesTo: p.scopeWords(l),
		WorstCase: l.worstCase(l.Quota),
	}
	note := func(format string, args ...any) { s.Notes = append(s.Notes, fmt.Sprintf(format, args...)) }
	for _, o := range l.overrides {
		note("where %s: %s", o.match, l.worstCase(o.quota))
	}
	s.Notes = append(s.Notes, l.sharingWords()...)
	if l.Shadow {
		note("in shadow: it counts and reports, and denies nothing")
	} else {
		note("%s", l.failureWords())
	}
	if len(l.CountIf) > 0 {
		note("refunded at finish unless the status is %s", joinWords(l.CountIf, " or "))
	}
	switch {
	case l.implied:
		note("this is the default; it leaves alone requests with none of the three")
	case l.ifMissing == skipLimit:
		note("skipped where a per attribute is missing")
	case l.ifMissing == denyRequest:
		note("denies a request that lacks a per attribute")
	}
	s.Notes = append(s.Notes, p.FrontendGaps(l)...)
	if l.validity != always() {
		note("in force%s", l.words(now))
	}
	const listed = 20
	for _, x := range p.Exemptions[:min(len(p.Exemptions), listed)] {
		if x.limits == nil || x.limits[l.Name] {
			note("exemption %s lifts it where %s%s", Printable(x.Name), x.match, x.words(now))
		}
	}
	if len(p.Exemptions) > listed {
		note("%d more exemptions are not listed", len(p.Exemptions)-listed)
	}
	return s
}

// scopeWords describes which requests the limit applies to, and how its counters are keyed.
func (p *Policy) scopeWords(l *Limit) string {
	words := "every request"
	if l == p.Baseline {
		words = "requests that no enforced limit applies to"
	} else if len(l.match) > 0 {
		words = "requests where " + l.match.String()
	}
	if l.Unit != amount.Requests {
		words += " with a cost in " + l.Unit
	}
	if len(l.except) > 0 {
		words += ", except where " + l.except.String()
	}
	if len(l.per) == 0 {
		return words + ", all on one counter"
	}
	var per []string
	for _, a := range l.per {
		per = append(per, p.attributes.names[a])
	}
	return words + ", for each " + strings.Join(per, " and ")
}

// worstCase describes the most that the limit admits under the quota.
func (l *Limit) worstCase(q *Quota) string {
	rule := &q.Rule
	period := q.Rate.periodWords()
	if rule.Closed {
		return "denies everything"
	}
	inUnits := l.inUnits
	counted := func(n amount.Decimal) string {
		if n.Float() == 1 && (l.Unit == amount.Requests || l.Unit == "tokens") {
			return "1 " + strings.TrimSuffix(l.Unit, "s")
		}
		return n.String() + " " + l.Unit
	}
	steady := counted(q.Rate.Amount) + " every " + period
	switch rule.Kind {
	case algorithm.TokenBucket:
		refill, spare := rule.Drained(q.Rate.Period)
		most := rule.Limit + refill + (spare+rule.Spare)/rule.Den
		return fmt.Sprintf(
			"%s at once, then %s: up to %s in any %s",
			inUnits(rule.Limit),
			steady,
			inUnits(most),
			period,
		)
	case algorithm.LeakyBucket:
		queued, _ := rule.Drained(rule.Period)
		return fmt.Sprintf(
			"%s, evenly spaced: up to %s admitted at once, each told to wait at most %s for its turn; "+
				"one request may cost up to %s, and holds back those after it",
			steady,
			inUnits(queued+1),
			spanWords(rule.Period),
			inUnits(rule.Limit),
		)
	case algorithm.FixedWindow:
		if rule.Calendar != algorithm.Epoch {
			steady = fmt.Sprintf("%s every calendar %s in %s", counted(q.Rate.Amount), period, rule.Zone)
		}
		return fmt.Sprintf(
			"%s: up to %s in a moment, across the edge between two windows",
			steady,
			inUnits(2*rule.Limit),
		)
	case algorithm.SlidingWindow:
		return fmt.Sprintf("%s, estimated from two windows: %s at once, and at worst just under %s in one %[4]s",
			steady, inUnits(rule.Limit), inUnits(2*rule.Limit), period)
	case algorithm.SlidingLog:
		return fmt.Sprintf("at most %s in any %s, which may all come at once", counted(inUnits(rule.Limit)), period)
	case algorithm.Permits:
		return fmt.Sprintf(
			"%s at a time; a permit lapses after %s unless renewed, even if its request still runs",
			counted(inUnits(rule.Limit)),
			spanWords(rule.Period),
		)
	default:
		panic(rule.Kind.Unhandled())
	}
}

// periodWords returns the period as it reads after "every", such as "minute" or "5 seconds".
func (r Rate) periodWords() string {
	if r.calendar == algorithm.Month {
		return "month"
	}
	return strings.TrimPrefix(spanWords(r.Period), "1 ")
}

// spanWords writes microseconds in the largest unit that divides them, such as "2 hours".
func spanWords(span int64) string {
	units := map[int64]string{
		7 * day:       "week",
		day:           "day",
		3600 * second: "hour",
		60 * second:   "minute",
		second:        "second",
	}
	for _, length := range slices.Backward(slices.Sorted(maps.Keys(units))) {
		if span == length {
			return "1 " + units[length]
		}
		if span > 0 && span%length == 0 {
			return fmt.Sprintf("%d %ss", span/length, units[length])
		}
	}
	return (time.Duration(span) * time.Microsecond).String()
}

// words returns a phrase such as " from X until Y", with a leading space, or "" if the span has no
// bounds.
func (v validity) words(now time.Time) (words string) {
	if v.notBefore != math.MinInt64 {
		words += " from " + time.UnixMicro(v.notBefore).UTC().Format(time.RFC3339)
	}
	if v.expires != math.MaxInt64 {
		words += " until " + time.UnixMicro(v.expires).UTC().Format(time.RFC3339)
	}
	if v.expires <= now.UnixMicro() {
		words += " (which has passed)"
	}
	return words
}

func (cs conditions) String() string {
	if len(cs) == 0 {
		return "any request comes"
	}
	return joinWords(cs, " and ")
}

func (c condition) String() string {
	const listed = 5
	var values []string
	for _, p := range c.patterns[:min(len(c.patterns), listed)] {
		values = append(values, Printable(p.text))
	}
	if len(c.patterns) > listed {
		values = append(values, fmt.Sprintf("%d more", len(c.patterns)-listed))
	}
	return Printable(c.name) + " is " + strings.Join(values, " or ")
}

// String returns the range as a policy writes it, such as "401" or "5xx".
func (r StatusRange) String() string {
	if r.From != r.To {
		return fmt.Sprintf("%dxx", r.From/100)
	}
	return fmt.Sprint(r.From)
}

func joinWords[T fmt.Stringer](items []T, separator string) string {
	words := make([]string, len(items))
	for i, item := range items {
		words[i] = item.String()
	}
	return strings.Join(words, separator)
}

// QuotaText returns one of the limit's quotas as text, such as "60/min, burst 10".
func (l *Limit) QuotaText(q *Quota) string {
	if burst := l.burstText(q); burst != "" {
		return l.rateText(q) + ", burst " + burst
	}
	return l.rateText(q)
}
