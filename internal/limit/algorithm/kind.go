package algorithm

import (
	"cmp"
	"fmt"
	"math"
	"slices"
)

// This file is the one place that lists the kinds: their numbers, their properties, the slots of
// their counters, and which function performs each operation. The operations are switches and not
// a table of functions, because an indirect call would move the caller's Counter to the heap.

// Kind identifies an algorithm.
type Kind uint8

// These numbers are stored in tickets and checkpoints, so they never change. A new kind takes the
// number after the last one here. Using a number twice does not compile.
const (
	// TokenBucket admits a burst at once, and refills at a steady rate.
	TokenBucket Kind = 1
	// LeakyBucket spaces requests evenly, by telling each how long to wait for its turn.
	LeakyBucket Kind = 2
	// FixedWindow counts usage in consecutive windows, each of which starts from zero.
	FixedWindow Kind = 3
	// SlidingWindow estimates the usage in the last period from two consecutive windows.
	SlidingWindow Kind = 4
	// SlidingLog counts the usage in the last period exactly, with an entry for each admission.
	SlidingLog Kind = 5
	// Permits limits concurrency. Each request holds a permit until it finishes or the permit
	// lapses.
	Permits Kind = 6
	// Note is not a limit, but a short text with a version, for compare-and-swap. A charge fits
	// only if its rule's Limit equals the version, which is 0 while there is no note, so a step can
	// depend on what a node last read. A cost above zero writes the rule's Text.
	Note Kind = 7
	// TicketRecord is reserved for the Redis hashes that hold tickets. It has no operations.
	TicketRecord Kind = 8
	// LogRecord is reserved for the Redis hashes that hold the totals of a budget's sliding logs.
	// It has no operations.
	LogRecord Kind = 9
)

// family groups the kinds that read the fields of a Rule in the same way.
type family uint8

const (
	unknownFamily family = iota
	bucketFamily
	windowFamily
	permitsFamily
	noteFamily
	reservedFamily
)

// properties holds the facts about one kind. The methods of Kind describe them.
type properties struct {
	name   string
	family family
	// listed is the position of a rate algorithm in RateKinds, from 1.
	listed      uint8
	slots       uint8
	hasEntries  bool
	keyLetter   byte
	periodInKey bool
}

// kinds is indexed by Kind. It has room for every value, so a look-up needs no bounds check.
var kinds = [math.MaxUint8 + 1]properties{
	TokenBucket: {name: "token_bucket", family: bucketFamily, listed: 1, slots: 6, keyLetter: 't'},
	LeakyBucket: {name: "leaky_bucket", family: bucketFamily, listed: 2, slots: 6, keyLetter: 'l'},
	FixedWindow: {name: "fixed_window", family: windowFamily, listed: 3, slots: 2, keyLetter: 'f'},
	SlidingWindow: {
		name: "sliding_window", family: windowFamily, listed: 5, slots: 3, keyLetter: 'w', periodInKey: true,
	},
	SlidingLog: {
		name: "sliding_log", family: windowFamily, listed: 4, slots: 2, keyLetter: 's', periodInKey: true,
		hasEntries: true,
	},
	Permits:      {name: "concurrency", family: permitsFamily, slots: 1, keyLetter: 'p', hasEntries: true},
	Note:         {name: "note", family: noteFamily, slots: 3, keyLetter: 'n'},
	TicketRecord: {name: "ticket_record", family: reservedFamily},
	LogRecord:    {name: "log_record", family: reservedFamily, slots: 2, keyLetter: 'r'},
}

// These constants index a State. Snapshots store the slots by position, so they never change.
const (
	// Every kind has expires: the instant from which the counter equals an unused one.
	expires = 0

	// A bucket stores when it will be empty, and the rate num/den of its last charge. Its level is
	// ((emptyAt − now) × num − early) / den. The instant and its remainder, early, are kept apart,
	// so that no refill is ever lost to rounding. refunded is a running total of refunds while it
	// is below RefundWrap, and otherwise a fence, which voids the refunds of earlier charges; see
	// noteRate.
	emptyAt  = 1
	early    = 2
	num      = 3
	den      = 4
	refunded = 5

	// A window stores its usage. A sliding window also stores the previous window's usage.
	used     = 1
	previous = 2

	// A note stores its version, and the length of its text in bytes.
	version  = 1
	textSize = 2
)

// Kinds returns a new slice of every kind that has operations, in the order of their numbers.
func Kinds() []Kind {
	var all []Kind
	for number := range kinds {
		if k := Kind(number); k.IsLimit() || k == Note {
			all = append(all, k)
		}
	}
	return all
}

// RateKinds returns a new slice of the kinds that a policy can name as a limit's algorithm, in the
// order in which messages list them.
func RateKinds() []Kind {
	rates := slices.DeleteFunc(Kinds(), func(k Kind) bool { return !k.IsRate() })
	slices.SortFunc(rates, func(a, b Kind) int { return cmp.Compare(kinds[a].listed, kinds[b].listed) })
	return rates
}

// String returns the kind's name as a policy spells it, such as "token_bucket". The zero Kind has
// an empty name, and any other unknown kind is shown by its number.
func (k Kind) String() string {
	if k != 0 && kinds[k].family == unknownFamily {
		return fmt.Sprintf("Kind(%d)", uint8(k))
	}
	return kinds[k].name
}

// IsBucket reports whether the kind's usage drains continuously, at the rate Num/Den of its rule.
func (k Kind) IsBucket() bool { return kinds[k].family == bucketFamily }

// IsWindow reports whether the kind counts what was used within the Period of its rule.
func (k Kind) IsWindow() bool { return kinds[k].family == windowFamily }

// IsRate reports whether the kind limits usage over time, that is, whether it is a bucket or a
// window.
func (k Kind) IsRate() bool { return k.IsBucket() || k.IsWindow() }

// IsLimit reports whether a policy's limit can have the kind: a rate algorithm, or Permits.
func (k Kind) IsLimit() bool { return k.IsRate() || kinds[k].family == permitsFamily }

// HasEntries reports whether the kind's counters keep a list of admissions or permits in
// Counter.Entries. In Redis, each such counter is a key of its own, and not a field of a hash.
func (k Kind) HasEntries() bool { return kinds[k].hasEntries }

// Slots returns how many leading slots of a State the kind uses, the expiry included.
func (k Kind) Slots() int { return int(kinds[k].slots) }

// KeyLetter returns the letter that stands for the kind in the names of stored keys.
func (k Kind) KeyLetter() byte { return kinds[k].keyLetter }

// PeriodInKey reports whether a counter can be read only with the Period that it was written with.
// The period is then part of the names of stored keys.
func (k Kind) PeriodInKey() bool { return kinds[k].periodInKey }

// Unhandled returns the error to panic with in the default case of a switch on kinds, so that a
// new kind never gets the behaviour of another by accident.
func (k Kind) Unhandled() error {
	return fmt.Errorf("algorithm: no case for kind %d (%s)", uint8(k), k)
}

// Advance drops from the counter whatever has expired by now. Call it before any other operation
// on the counter at that instant.
func (r *Rule) Advance(c *Counter, now int64) {
	if now >= c.State[expires] {
		*c = Counter{}
		return
	}
	switch r.Kind {
	case TokenBucket, LeakyBucket, FixedWindow, Note:
		// These counters expire only as a whole.
	case SlidingWindow:
		r.slidingAdvance(&c.State, now)
	case SlidingLog:
		r.logAdvance(c, now)
	case Permits:
		permitsAdvance(c, now)
	default:
		panic(r.Kind.Unhandled())
	}
}

// Wait returns how long it takes until cost fits: 0 if it fits now, and Never if it never will. It
// does not change the counter.
func (r *Rule) Wait(c *Counter, now, cost int64) int64 {
	if r.Closed {
		return Never
	}
	switch r.Kind {
	case TokenBucket:
		return r.tokenWait(&c.State, now, cost)
	case LeakyBucket:
		return r.leakyWait(&c.State, now, cost)
	case FixedWindow:
		return r.fixedWait(&c.State, now, cost)
	case SlidingWindow:
		return r.slidingWait(&c.State, now, cost)
	case SlidingLog:
		return r.logWait(c, now, cost)
	case Permits:
		return r.permitsWait(c, now, cost)
	case Note:
		return r.noteWait(&c.State)
	default:
		panic(r.Kind.Unhandled())
	}
}

// Take charges cost to the counter, whether or not it fits. It returns how long the caller must
// wait for its turn in a leaky bucket, and a receipt for Refund. For Permits, holder identifies the
// new permit. A closed rule charges nothing.
func (r *Rule) Take(c *Counter, now, cost, holder int64) (delay int64, receipt Receipt) {
	// The clock of a replayed log may start at 0, but an At of 0 means that there is no receipt.
	receipt = Receipt{At: max(now, 1), Cost: cost}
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
	case Permits:
		r.permitsTake(c, now, holder)
	case Note:
		r.noteTake(c, now)
	default:
		panic(r.Kind.Unhandled())
	}
	return delay, receipt
}

// Refund gives back up to amount of the charge that the receipt describes, but no part that has
// already refilled or expired. A zero receipt stands for a charge made just now. For Permits, it
// releases the holder's permit.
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
	case Permits:
		permitsRelease(c, holder)
	case Note:
		// Writing a note cannot be taken back.
	default:
		panic(r.Kind.Unhandled())
	}
}

// Report returns how much of the allowance is left, and how long it takes until all of it is back.
// Neither is negative. For a Note, remaining is the version. It does not change the counter.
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
		remaining = r.Limit - s[used]
		reset = r.fixedEnd(s, now) - now
	case SlidingWindow:
		remaining, reset = r.slidingReport(s, now)
	case SlidingLog:
		remaining = r.Limit - s[used]
		reset = s[expires] - now
	case Permits:
		remaining = r.Limit - int64(len(c.Entries))
		reset = newest(c.Entries) - now
	case Note:
		remaining = s[version]
	default:
		panic(r.Kind.Unhandled())
	}
	return max(remaining, 0), max(reset, 0)
}

// Expand rebuilds a counter from the result of Counter.Condense. A sliding log comes back as a
// single entry, at the instant of its latest admission.
func (r *Rule) Expand(from Condensed) Counter {
	var c Counter
	if r.Closed {
		return c
	}
	switch r.Kind {
	case TokenBucket, LeakyBucket:
		c.State = State{expires: from.Expires, emptyAt: from.Expires, num: r.Num, den: r.Den}
	case FixedWindow, SlidingWindow:
		c.State = State{expires: from.Expires, used: int64(from.Used), previous: int64(from.Previous)}
	case SlidingLog:
		c.State = State{expires: from.Expires, used: int64(from.Used)}
		c.Entries = []Entry{{At: from.Expires - r.Period, Value: int64(from.Used)}}
	case Permits, Note:
		// These counters are never condensed.
	default:
		panic(r.Kind.Unhandled())
	}
	return c
}
