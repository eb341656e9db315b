package redis

import (
	"errors"
	"fmt"

	"github.com/tinylib/msgp/msgp"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// A charge's verdict in the reply is its wait, algorithm.Never, or one of these.
const (
	// verdictSkipped says that the charge was not needed, or that its ticket has no receipt for it.
	verdictSkipped = -2
	// verdictCharged says that the charge was made. A leaky bucket's delay is subtracted from it.
	verdictCharged = -3
)

// runSplit begins the reply for a series of equal steps that the script decided one by one. Their
// outcomes come later in the reply, after the time.
const runSplit = -1

// errClockMissed says that the time in Redis was outside the calendar windows whose boundaries the
// node sent.
var errClockMissed = errors.New("the clock of Redis keeps jumping")

// replyReader reads the values of the reply that scripts/main.lua describes. After an error, it keeps the
// error and returns zero values.
type replyReader struct {
	rest []byte
	err  error
}

func (r *replyReader) next() (n int64) {
	if r.err == nil {
		n, r.rest, r.err = msgp.ReadInt64Bytes(r.rest)
	}
	return n
}

func (r *replyReader) text() (text string) {
	if r.err == nil {
		text, r.rest, r.err = msgp.ReadStringBytes(r.rest)
	}
	return text
}

// bytes reads a string without copying it, so the result shares the reply's memory.
func (r *replyReader) bytes() (text []byte) {
	if r.err == nil {
		text, r.rest, r.err = msgp.ReadStringZC(r.rest)
	}
	return text
}

// decode fills in the results of the steps that e has encoded, and records the budgets' values from
// the reply in the node's copy. It returns the time in Redis. If the error is errClockMissed or a
// refusal, it has changed nothing, and nothing was charged.
func decode(reply []byte, b *batch, e *encoder, k *keeper) (now int64, err error) {
	count, reply, err := msgp.ReadArrayHeaderBytes(reply)
	r := replyReader{reply, err}
	if count == 1 {
		return r.next(), errClockMissed
	}
	if count == 2 && e.hasBudgets {
		now = r.next()
		return now, refusal(r.next())
	}
	var splitRuns [][]queuedCharge
	for _, i := range e.steps {
		step := &b.steps[i]
		head := r.next()
		if step.ticket.Action != store.NoTicket {
			step.ticket.Found = store.TicketStatus(head)
			r.next() // the action
			r.next() // the record
			if hasRecord(step.ticket.Action) {
				r.next() // the life
			} else {
				step.receipts = r.text()
			}
			r.next() // the holder
		}
		r.outcomes(b.charges[step.start:step.end])
		if step.run > 1 {
			run := b.charges[step.start:][:step.run]
			if head == runSplit {
				splitRuns = append(splitRuns, run)
			} else {
				spread(run, head)
			}
		}
	}
	now = r.next()
	for _, run := range splitRuns {
		r.outcomes(run)
	}
	if e.hasBudgets {
		r.budgets(e.groups, k)
	}
	if r.err != nil {
		return 0, fmt.Errorf("unreadable reply from the script: %w", r.err)
	}
	return now, nil
}

// budgets reads the budgets' values into the node's copy, and then the logical time of the batch's
// changes.
func (r *replyReader) budgets(groups []group, k *keeper) {
	for i := range groups {
		if g := &groups[i]; g.isBudget {
			k.budgets.copies.record(&g.at, len(g.fields), func(n int) (field, []byte) { return g.fields[n], r.bytes() })
		}
	}
	k.recordStamp(r.next())
}

// outcomes reads an outcome for each of the charges.
func (r *replyReader) outcomes(charges []queuedCharge) {
	for i := range charges {
		c := &charges[i]
		verdict := r.next()
		remaining := r.next()
		c.Outcome = store.Outcome{Remaining: max(remaining, 0)}
		if verdict == algorithm.Never && c.Rule.Kind == algorithm.Note {
			c.Outcome.Note = r.text()
		} else {
			c.Outcome.Reset = max(r.next(), 0)
		}
		if c.Mode == store.Force && c.Rule.Kind == algorithm.FixedWindow {
			c.Outcome.Excess = max(-remaining, 0)
		}
		switch {
		case verdict <= verdictCharged:
			c.Outcome.Charged = true
			c.Outcome.Delay = verdictCharged - verdict
		case verdict == verdictSkipped:
			c.Outcome.Skipped = true
		default:
			c.Outcome.Wait = verdict
			c.Outcome.Charged = c.Mode == store.Force
		}
	}
}

// spread gives each step of a run (a series of equal steps, sent as one) the outcome that it would
// have had by itself. A token bucket has admitted the whole run, so spread works back from the last
// outcome and the final level, which is in units of 1/Den.
func spread(run []queuedCharge, level int64) {
	outcome := run[0].Outcome
	rule := run[0].Rule
	cost := run[0].Cost
	for i := len(run) - 1; i >= 0; i-- {
		outcome.Reset = (level + rule.Num - 1) / rule.Num
		run[i].Outcome = outcome
		outcome.Remaining += cost
		level -= cost * rule.Den
	}
}
