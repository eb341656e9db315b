// Package transaction turns the limits that apply to a request into the one atomic step that the
// store applies for it. The engine builds a Transaction and reads the outcomes. If the store fails,
// package failover fills in the outcomes instead.
package transaction

import (
	"slices"

	"github.com/weirhq/weir/internal/base/reuse"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/ticket"
)

// WaitUnavailable is the Outcome.Wait of a charge that only the store could admit, while the store
// is down.
const WaitUnavailable = algorithm.Never - 1

// Transaction is the store step for one request, with what is needed to interpret its outcomes.
// Reuse one, and building it allocates nothing. It is not safe for concurrent use.
type Transaction struct {
	Step store.Step
	// Owners has the limit that each of the step's charges belongs to.
	Owners []*policy.Applied

	// IsPeek says that no counter is charged, because the request only peeks, or lacks an
	// attribute that an enforced limit requires.
	IsPeek bool
	// IsRecord says that every charge is made, whether or not it fits.
	IsRecord bool
	// Degraded is true if the outcomes did not come from the store's counters alone, as during an
	// outage.
	Degraded bool

	// NeedsTicket says that the request gets a ticket if it is admitted.
	NeedsTicket bool
	// TicketIsOptional says that no enforced limit needs the ticket. IssueTicket sets it.
	TicketIsOptional bool
	// Ticket is the ticket's text, or empty if there is no ticket.
	Ticket string
	// Labels is what the ticket carries for reports, or nil. IssueTicket sets it.
	Labels *decision.Labels
}

// Build resets the transaction for a request that a policy has evaluated. It adds a charge for each
// limit that applies and has a key, after a charge for the caller's guarantee in that limit, if
// any. Call IssueTicket next if Build sets NeedsTicket.
func (t *Transaction) Build(r *decision.Request, evaluation *policy.Evaluation) {
	applied := evaluation.Applied
	peek := r.Peek
	needsFinish := false
	for i := range applied {
		a := &applied[i]
		peek = peek || a.Missing && !a.Limit.Shadow
		needsFinish = needsFinish || a.Limit.NeedsFinish()
	}

	t.Step.Charges = t.Step.Charges[:0]
	t.Owners = t.Owners[:0]
	t.IsPeek = peek && !r.Record
	t.IsRecord = r.Record
	t.Degraded = false
	for i := range applied {
		a := &applied[i]
		if a.Missing {
			continue
		}
		if a.Own != nil {
			t.addCharge(r, a, a.Own.Table, &a.Own.Rule, 0)
		}
		t.addCharge(r, a, a.Limit.Table, a.Rule(), a.Floor).Otherwise = a.Own != nil
	}
	t.Step.Ticket = store.Ticket{}
	t.Step.Now = 0
	t.Ticket = ""
	mayHaveTicket := !peek && r.Ticket != decision.TicketNever && !evaluation.UnknownCaller
	t.NeedsTicket = mayHaveTicket && (needsFinish || asksForTicket(r))
}

func (t *Transaction) addCharge(
	r *decision.Request,
	a *policy.Applied,
	table *store.Table,
	rule *algorithm.Rule,
	floor int64,
) *store.Charge {
	charge := reuse.Next(&t.Step.Charges)
	charge.Table = table
	charge.Rule = rule
	charge.Cost = a.Cost
	charge.Floor = floor
	charge.Slack = a.Quota.Slack
	charge.Mode = t.ModeOf(a)
	charge.Otherwise = false
	t.Owners = append(t.Owners, a)
	charge.Key.Set(a.Key)
	if r.Ticket == decision.TicketNever && rule.Kind == algorithm.Permits {
		// The request needs a free permit but takes none, since it gets no ticket with which to
		// free the permit.
		charge.Cost = 0
		charge.Floor = 1
	}
	return charge
}

// ModeOf returns the mode in which this transaction charges the limit.
func (t *Transaction) ModeOf(a *policy.Applied) store.Mode {
	switch {
	case t.IsRecord:
		return store.Force
	case t.IsPeek:
		return store.Peek
	case a.Limit.Shadow:
		return store.Shadow
	}
	return store.Enforce
}

// NeedsStore reports whether the step has a charge or a ticket, and so must go to the store.
func (t *Transaction) NeedsStore() bool {
	return len(t.Step.Charges) > 0 || t.Step.Ticket.Action != store.NoTicket
}

// asksForTicket reports whether the request's mode calls for a ticket, whichever limits apply.
func asksForTicket(r *decision.Request) bool {
	if r.Ticket == decision.TicketForUnits {
		return slices.ContainsFunc(r.Costs, func(cost amount.Cost) bool { return cost.Unit != amount.Requests })
	}
	return r.Ticket == decision.TicketAlways
}

// IssueTicket encodes the request's ticket, and makes the step record it if the step is admitted.
// labels is nil if no report should count the finish.
func (t *Transaction) IssueTicket(r *decision.Request, labels *decision.Labels) {
	content := ticket.Ticket{Charges: t.Step.Charges, Labels: labels}
	isOptional := true
	for _, a := range t.Owners {
		l := a.Limit
		content.Terms = append(content.Terms, ticket.TermsOf(l))
		if !l.Shadow && (r.Ticket == decision.TicketAlways || l.Unit != amount.Requests || l.NeedsFinish()) {
			isOptional = false
		}
	}
	t.Step.Ticket = store.Ticket{Action: store.Open, Life: content.Life(), Optional: isOptional}
	if r.Prolongs {
		t.Step.Ticket.Life = content.ProlongedLife()
	}
	t.Ticket, t.Step.Ticket.ID = content.Encode()
	t.TicketIsOptional = isOptional
	t.Labels = labels
}
