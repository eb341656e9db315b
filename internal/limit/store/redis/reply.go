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

const (
	// replyHeadSize is the number of values in the reply before the levels of the plain charges.
	replyHeadSize = 2
	// clockMissed is the reason for a refusal that stands for errClockMissed.
	clockMissed = -1
)

// errClockMissed says that the time in Redis was outside the calendar windows whose boundaries the
// node sent.
var errClockMissed = errors.New("the clock of Redis keeps jumping")

// replyReader reads the values of the reply that scripts/main.lua describes. After an error, it keeps
// the error and returns zero values.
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

func (r *replyReader) arraySize() (size uint32) {
	if r.err == nil {
		size, r.rest, r.err = msgp.ReadArrayHeaderBytes(r.rest)
	}
	return size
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
	r := replyReader{rest: reply}
	size := r.arraySize()
	now = r.next()
	switch why := r.next(); {
	case why == clockMissed:
		return now, errClockMissed
	case why != 0:
		return now, refusal(why)
	}
	e.levels = e.levels[:0]
	for range e.plain.termsOf {
		e.levels = append(e.levels, r.next())
	}
	if e.hasBudgets {
		r.budgets(e.groups, k)
	} else if len(e.levels) == 0 && size > replyHeadSize {
		r.next() // the room that no level has taken
	}
	if r.err == nil && e.settlePlain(b, now) {
		r.fullSteps(b, e)
	}
	if r.err != nil {
		return 0, fmt.Errorf("unreadable reply from the script: %w", r.err)
	}
	return now, nil
}

// settlePlain sets the outcomes of the steps that plain.lua has applied, and sets the slot of the
// steps that it has deferred to 0. It reports whether any step is left.
func (e *encoder) settlePlain(b *batch, now int64) (hasOthers bool) {
	for i := range e.steps {
		sent := &e.steps[i]
		first := sent.slot - replyHeadSize - 1
		if sent.slot == 0 || e.levels[first] == levelDeferred {
			sent.slot = 0
			hasOthers = true
			continue
		}
		step := &b.steps[sent.index]
		count := step.end - step.start
		for n := range step.run {
			e.plain.settle(b.charges[step.start+n:][:count], e.plain.termsOf[first:][:count], e.levels[first:], now)
		}
	}
	return hasOthers
}

// fullSteps reads the array of steps.lua, and sets the results of the steps that have no slot.
func (r *replyReader) fullSteps(b *batch, e *encoder) {
	r.arraySize()
	var runs [][]queuedCharge
	for _, sent := range e.steps {
		step := &b.steps[sent.index]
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
		if sent.slot == 0 && step.run == 1 {
			r.outcomes(b.charges[step.start:step.end])
			continue
		}
		for range chargeSize * (step.end - step.start) {
			r.next()
		}
		if sent.slot == 0 {
			runs = append(runs, b.charges[step.start:][:step.run])
		}
	}
	for _, run := range runs {
		r.outcomes(run)
	}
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
