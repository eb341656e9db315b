// Package algorithm is the arithmetic of limits: pure functions of a rule, a
// counter, an instant and a cost.
//
// Instants and durations are microseconds, and amounts are whole numbers of a
// unit's smallest part. Every number stays below 2^53, so that the Lua twin of
// this package, which has only doubles, gives the same answers.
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

	// maxUsed is where debt stops growing.
	maxUsed = 2 * MaxAmount
	// horizon is the longest that a bucket may need to drain: 50 years.
	horizon = 50 * 365 * 86_400 * 1_000_000
)

// Kind names an algorithm. Its values are stored in tickets.
type Kind uint8

// The algorithms.
const (
	TokenBucket Kind = iota + 1
	LeakyBucket
	FixedWindow
	SlidingWindow
	SlidingLog
	Permits
	Note
)

func (k Kind) String() string {
	return [...]string{"", "token_bucket", "leaky_bucket", "fixed_window", "sliding_window", "sliding_log", "concurrency", "note"}[k]
}

// IsBucket reports whether the kind drains continuously.
func (k Kind) IsBucket() bool { return k == TokenBucket || k == LeakyBucket }

// HasEntries reports whether the kind's counters use Counter.Entries.
func (k Kind) HasEntries() bool { return k == SlidingLog || k == Permits }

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

// expires is the slot that all algorithms share.
const expires = 0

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

// Advance drops what has expired by now. It comes before any other method.
func (r *Rule) Advance(c *Counter, now int64) {
	switch {
	case now >= c.State[expires]:
		*c = Counter{}
	case r.Kind == SlidingWindow:
		r.slidingAdvance(&c.State, now)
	case r.Kind == SlidingLog:
		r.logAdvance(c, now)
	case r.Kind == Permits:
		permitsAdvance(c, now)
	}
}

// Wait is how long until cost fits: 0 if it does now, or Never.
func (r *Rule) Wait(c *Counter, now, cost int64) int64 {
	switch {
	case r.Closed:
		return Never
	case r.Kind == LeakyBucket:
		return r.leakyWait(&c.State, now, cost)
	case r.Kind == Note:
		return r.noteWait(&c.State)
	case cost > r.Limit:
		return Never
	}
	switch r.Kind {
	case TokenBucket:
		return r.tokenWait(&c.State, now, cost)
	case FixedWindow:
		return r.fixedWait(&c.State, now, cost)
	case SlidingWindow:
		return r.slidingWait(&c.State, now, cost)
	case SlidingLog:
		return r.logWait(c, now, cost)
	default:
		return r.permitsWait(c, now, cost)
	}
}

// Take charges cost whether or not it fits, and returns how long the caller
// must wait for its turn. holder names a permit.
func (r *Rule) Take(c *Counter, now, cost, holder int64) (delay int64, receipt Receipt) {
	receipt = Receipt{At: max(now, 1), Cost: cost} // a log may start at 0, which stands for no receipt
	if cost == 0 || r.Closed {
		return 0, receipt
	}
	switch r.Kind {
	case TokenBucket:
		r.noteRate(&c.State, now)
		receipt.Mark = r.fill(&c.State, now, cost)
		receipt.Refunded = c.State[refunded]
	case LeakyBucket:
		r.noteRate(&c.State, now)
		delay = r.leakyTurn(&c.State, now)
		receipt.Mark = r.fill(&c.State, now, cost)
		receipt.Refunded = c.State[refunded]
	case FixedWindow:
		receipt.Mark = r.fixedTake(&c.State, now, cost)
	case SlidingWindow:
		receipt.Mark = r.slidingTake(&c.State, now, cost)
	case SlidingLog:
		receipt.Mark = r.logTake(c, now, cost)
	case Note:
		r.noteTake(c, now)
	default:
		r.permitsTake(c, now, holder)
	}
	return delay, receipt
}

// Refund returns up to amount of a charge, but no part that has already
// refilled or expired. A zero receipt stands for a charge made just now.
func (r *Rule) Refund(c *Counter, now, amount, holder int64, receipt Receipt) {
	if amount == 0 || c.State[expires] == 0 {
		return
	}
	if receipt.At == 0 {
		receipt = Receipt{At: now, Cost: amount, Mark: c.State[expires]}
		if r.Kind.IsBucket() {
			receipt.Mark = 0
			receipt.Refunded = c.State[refunded]
		} else if r.Kind == SlidingLog {
			receipt.Mark -= r.Period
		}
	}
	amount = min(amount, receipt.Cost)
	switch r.Kind {
	case TokenBucket, LeakyBucket:
		r.bucketRefund(&c.State, now, amount, receipt)
	case FixedWindow, SlidingWindow:
		r.windowRefund(&c.State, amount, receipt.Mark)
	case SlidingLog:
		r.logRefund(c, amount, receipt.Mark)
	default:
		permitsRelease(c, holder)
	}
}

// Report gives what is left, and how long until the whole allowance is back.
func (r *Rule) Report(c *Counter, now int64) (remaining, reset int64) {
	if r.Closed {
		return 0, 0
	}
	s := &c.State
	switch r.Kind {
	case TokenBucket:
		remaining = r.tokenRemaining(s, now)
		reset = s[emptyAt] - now
	case LeakyBucket:
		remaining = r.leakyRemaining(s, now)
		reset = s[emptyAt] - now
	case FixedWindow:
		remaining, reset = r.Limit-s[used], r.fixedEnd(s, now)-now
	case SlidingWindow:
		remaining, reset = r.slidingReport(s, now)
	case SlidingLog:
		remaining = r.Limit - s[used]
		reset = s[expires] - now
	case Note:
		remaining = s[version]
	default:
		remaining, reset = r.Limit-int64(len(c.Entries)), newest(c.Entries)-now
	}
	return max(remaining, 0), max(reset, 0)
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
