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
	// Never is the wait of a cost that no passage of time lets in.
	Never = -1
	// MaxUsed is where debt stops growing.
	MaxUsed = 2 * MaxAmount

	// horizon is the longest that a bucket may need to drain: 50 years.
	horizon = 50 * 365 * 86_400 * 1_000_000
)

// Rule holds the parameters of one charge.
type Rule struct {
	Kind Kind
	// Closed refuses everything, even a cost of zero.
	Closed bool
	// Limit is a window's allowance, the number of permits, a leaky bucket's
	// largest cost, or the whole part of a token bucket's burst, whose fraction
	// is Spare/Den.
	Limit, Spare int64
	// Period is a window's length, a leaky bucket's longest delay, or how long
	// a permit is held.
	Period int64
	// A bucket drains Num every Den microseconds, and holds at most Ceiling,
	// debt included.
	Num, Den, Ceiling int64
	// Calendar and Zone align a fixed window.
	Calendar Calendar
	Zone     *time.Location
	// End, until it has come, is the end of the fixed window, whatever the alignment says.
	End int64
	// Text is what a note is set to, for Period.
	Text string
}

// State is the fixed part of a counter. Each algorithm names its own slots, and
// the zero State is an unused counter.
type State [6]int64

// Expires is the instant from which the counter equals an unused one.
func (s *State) Expires() int64 { return s[expires] }

// Entry is an admission in a sliding log (its instant and cost) or a permit
// (when it lapses, and its holder).
type Entry struct{ At, Value int64 }

// Counter is one key's usage.
type Counter struct {
	State   State
	Entries []Entry // ordered by At
}

// Receipt records a charge, so that a refund can tell how much of it still
// counts.
type Receipt struct {
	At, Cost int64
	// Mark is a bucket's level after the charge, a window's expiry, or the
	// instant of a log's entry.
	Mark int64
	// Refunded is a bucket's running total of refunds when it was charged.
	Refunded int64
}

// newest is the instant of the last entry, or long ago.
func newest(entries []Entry) int64 {
	if len(entries) == 0 {
		return math.MinInt64 / 2
	}
	return entries[len(entries)-1].At
}

// Widened returns a copy of the rule with the largest allowance. Every charge fits it, and what
// remains of it tells what was used.
func (r *Rule) Widened() *Rule {
	widened := *r
	widened.Limit = MaxAmount
	widened.Spare = 0
	return &widened
}

// PerSecond is the rule's long-run rate, or for permits their number.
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

// Plausible reports whether a rule from outside is safe to compute with.
func (r *Rule) Plausible() bool {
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
