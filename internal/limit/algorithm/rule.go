// Package algorithm is the arithmetic of limits. Its operations depend only on a rule, a counter,
// an instant and a cost. They do no I/O, read no clock and never block.
//
// Instants and durations are microseconds, and amounts are whole numbers of a unit's smallest
// part. Every number stays below 2^53, so that the Lua version of this package in store/redis,
// which has only doubles, gives the same results.
//
// kind.go lists the algorithms and dispatches each operation, and each algorithm has a file with
// its arithmetic. rule.go has the types that they share, and exact.go the division that cannot
// overflow. part.go divides a rule among nodes or regions.
package algorithm

import (
	"math"
	"time"
)

const (
	// MaxAmount is the largest cost, limit, burst or rate term.
	MaxAmount = 1_000_000_000_000_000
	// Never is the wait of a cost that will never fit, however much time passes.
	Never = -1
	// MaxUsed is the most usage that a counter records. Debt beyond it is dropped.
	MaxUsed = 2 * MaxAmount

	// horizon is the longest that a bucket may need to drain: 50 years.
	horizon = 50 * 365 * 86_400 * 1_000_000
)

// Rule holds the parameters that a charge is judged by. No method changes a Rule, so goroutines may
// share one. The operations panic if Kind is not among Kinds.
type Rule struct {
	// Kind selects the algorithm, which decides what the other fields mean.
	Kind Kind
	// Closed makes the rule refuse everything, even a cost of zero.
	Closed bool
	// Limit is a window's allowance, the number of permits, a leaky bucket's largest cost, a note's
	// expected version, or the whole part of a token bucket's burst. The fractional part of that
	// burst is Spare/Den.
	Limit, Spare int64
	// Period is a window's length, a leaky bucket's longest delay, or how long a permit or a note
	// lasts.
	Period int64
	// A bucket drains Num every Den microseconds. It holds at most Ceiling, debt included.
	Num, Den, Ceiling int64
	// Calendar says what a fixed window aligns to. Unless it is Epoch, Zone is the time zone.
	Calendar Calendar
	Zone     *time.Location
	// End overrides the alignment: before the instant End, the current fixed window ends at End.
	End int64
	// Text is the text that a charge writes to a counter of the kind Note.
	Text string
}

// State is the fixed-size part of a counter. kind.go names each algorithm's slots. The zero State
// is an unused counter.
type State [6]int64

// Expires returns the instant from which the counter equals an unused one.
func (s *State) Expires() int64 { return s[expires] }

// Entry is an item of a counter's list. In a sliding log, At is the instant of an admission and
// Value is its cost. For a permit, At is when the permit lapses and Value is its holder. A note
// keeps 16 bytes of its text in each Entry.
type Entry struct{ At, Value int64 }

// Counter is one key's usage of one limit. The zero Counter is unused. A Counter is not safe for
// concurrent use.
type Counter struct {
	State   State
	Entries []Entry // ordered by At
}

// Receipt records a charge, so that a later refund can tell how much of the charge still counts.
type Receipt struct {
	// At is the instant of the charge, and Cost is its amount. At is 0 if there was no charge.
	At, Cost int64
	// Mark depends on the algorithm. It is a bucket's level after the charge, a window's expiry, or
	// the instant of a sliding log's entry.
	Mark int64
	// Refunded is a bucket's running total of refunds when it was charged.
	Refunded int64
}

// newest returns the instant of the last entry, or an instant far in the past if there is none.
func newest(entries []Entry) int64 {
	if len(entries) == 0 {
		return math.MinInt64 / 2
	}
	return entries[len(entries)-1].At
}

// Widened returns a copy of the rule whose allowance is MaxAmount. Under the copy, MaxAmount minus
// what remains is the amount that a counter has used.
func (r *Rule) Widened() *Rule {
	widened := *r
	widened.Limit = MaxAmount
	widened.Spare = 0
	return &widened
}

// PerSecond returns the long-run rate that the rule admits, or for Permits the number of permits.
// It returns 0 for a closed rule, and panics for a kind that is not a limit.
func (r *Rule) PerSecond() float64 {
	switch {
	case r.Closed:
		return 0
	case r.Kind.IsBucket():
		return 1e6 * float64(r.Num) / float64(r.Den)
	case r.Kind.IsWindow():
		return 1e6 * float64(r.Limit) / float64(r.Period)
	case r.Kind == Permits:
		return float64(r.Limit)
	default:
		panic(r.Kind.Unhandled())
	}
}

// IsValid reports whether a rule that came from outside, such as from a ticket or another region,
// is that of a limit and is safe to compute with.
func (r *Rule) IsValid() bool {
	for _, n := range [...]int64{r.Limit, r.Spare, r.Period, r.Num, r.Den, r.Ceiling} {
		if n < 0 || n > MaxUsed {
			return false
		}
	}
	switch {
	case !r.Kind.IsLimit() || r.Calendar > Month || r.Calendar != Epoch && r.Zone == nil:
		return false
	case r.Closed:
		return true
	case r.Kind.IsBucket():
		return r.Num > 0 && r.Den > 0
	}
	return r.Period > 0
}
