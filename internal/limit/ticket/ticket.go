// Package ticket defines the ticket that an admitted request gets, and builds the store steps that
// finish or renew a ticket. It does no I/O.
//
// ticket.go has a ticket's content and lifetime, format.go its text, which is a stored format, and
// correct.go the corrections that a report of usage makes to its charges.
package ticket

import (
	"slices"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

// These times are in microseconds.
const (
	// DefaultLife is how long a ticket without permits lasts. A ticket with a charge that its
	// finish may correct lasts at least this long.
	DefaultLife = 600e6
	// FinishedLife is how long the store remembers a finished ticket, and so recognises a repeated
	// finish.
	FinishedLife = 60e6
)

// Ticket is the content of a ticket. It is not safe for concurrent use.
type Ticket struct {
	// Charges lists what the admitted request was charged. Terms[i] says how the usage that is
	// reported when the request finishes applies to Charges[i].
	Charges []store.Charge
	Terms   []Terms
	// Labels is nil if no report should count the finish.
	Labels *decision.Labels
	// IsLocal marks a ticket that was issued while the store was down. Only the node that issued
	// the ticket has its record.
	IsLocal bool
	// Issued is when a ticket from an outage was issued, in Unix microseconds. It is 0 if unknown.
	Issued int64
}

// Terms says how a report of usage applies to one charge. It copies those settings from the
// charge's limit, so that the ticket can be finished under any later policy.
type Terms struct {
	Unit     string
	Decimals int
	CountIf  []policy.StatusRange
}

// TermsOf returns the terms for a charge on the limit.
func TermsOf(l *policy.Limit) Terms {
	return Terms{Unit: l.Unit, Decimals: l.Decimals, CountIf: l.CountIf}
}

// Spans holds the lifetimes of a ticket's permits, in microseconds. Hold and Life are DefaultLife
// if the ticket has no enforced permit, since permits in shadow must not shorten a ticket's life.
type Spans struct {
	// Hold is how soon the ticket must be renewed to keep all of its permits.
	Hold int64
	// Life is the time until the last permit lapses.
	Life int64
	// HasPermits says that there is at least one permit, enforced or not.
	HasPermits bool
}

// SpansOf returns the spans of a ticket with these charges.
func SpansOf(charges []store.Charge) Spans {
	var s Spans
	for i := range charges {
		c := &charges[i]
		if c.Rule.Kind != algorithm.Permits {
			continue
		}
		s.HasPermits = true
		if c.Mode == store.Enforce {
			s.Life = max(s.Life, c.Rule.Period)
			if s.Hold == 0 || c.Rule.Period < s.Hold {
				s.Hold = c.Rule.Period
			}
		}
	}
	if s.Life == 0 {
		s.Hold = DefaultLife
		s.Life = DefaultLife
	}
	return s
}

// Life returns how long the store must keep the ticket's record, in microseconds. A ticket with
// charges to correct outlasts its permits, so that a lapsed permit does not lose the real usage.
func (t *Ticket) Life() int64 {
	life := SpansOf(t.Charges).Life
	if t.hasCorrections() {
		return max(life, DefaultLife)
	}
	return life
}

// ProlongedLife returns how long the store must keep the ticket's record, in microseconds, for a
// finish to be able to correct each charge for as long as the charge counts. It is at least Life.
func (t *Ticket) ProlongedLife() int64 {
	life := t.Life()
	for i := range t.Charges {
		rule := t.Charges[i].Rule
		if !isCorrectable(t.Terms[i]) || rule.Closed {
			continue
		}
		// Twice a limit's span covers a sliding window's two periods, the longest month, and a
		// bucket in debt.
		switch {
		case rule.Kind.IsWindow():
			life = max(life, 2*rule.Period)
		case rule.Kind.IsBucket():
			timeToRefill := float64(rule.Limit) * float64(rule.Den) / float64(rule.Num)
			life = max(life, int64(min(2*timeToRefill, algorithm.MaxAmount)))
		}
	}
	return life
}

// hasCorrections reports whether any charge is an estimate, or depends on the response's status.
func (t *Ticket) hasCorrections() bool { return slices.ContainsFunc(t.Terms, isCorrectable) }

func isCorrectable(t Terms) bool { return t.Unit != amount.Requests || len(t.CountIf) > 0 }

// MadeAndOwed splits t.Charges into made, which were applied to counters, and owed, which the store
// has yet to be sent. Only a ticket from an outage has owed charges, which it lists last, with the
// mode Peek. Call MadeAndOwed before FinishStep, which overwrites the modes.
func (t *Ticket) MadeAndOwed() (made, owed []store.Charge) {
	firstPeek := slices.IndexFunc(t.Charges, func(c store.Charge) bool { return c.Mode == store.Peek })
	if t.IsLocal && firstPeek >= 0 {
		return t.Charges[:firstPeek], t.Charges[firstPeek:]
	}
	return t.Charges, nil
}

// FinishStep returns the step that frees the ticket's permits and corrects its charges. It turns
// t.Charges into those corrections in place. If usage is PermitsOnly and a charge may still need
// correcting, the step keeps the ticket open. An error means that usage is invalid.
func (t *Ticket) FinishStep(id store.TicketID, usage decision.Usage) (*store.Step, error) {
	step := &store.Step{Charges: t.Charges, Ticket: store.Ticket{Action: store.Finish, ID: id, Life: FinishedLife}}
	if usage.PermitsOnly && t.hasCorrections() {
		step.Ticket.Action = store.Renew
		step.Ticket.Life = DefaultLife
	}
	if usage.Prolongs {
		step.Ticket.Life = t.ProlongedLife()
	}
	return step, t.correct(usage)
}

// RenewStep returns the step that restarts the lifetime of the ticket and its permits.
func (t *Ticket) RenewStep(id store.TicketID) *store.Step {
	step := &store.Step{
		Charges: slices.Clone(t.Charges),
		Ticket:  store.Ticket{Action: store.Renew, ID: id, Life: t.Life()},
	}
	for i := range step.Charges {
		step.Charges[i].Mode = store.Peek
	}
	return step
}
