// Package redeem finishes and renews tickets, wherever their records are kept: in the store or, for
// a ticket from an outage, among the node's emergency counters.
//
// redeem.go has the usual path. lost.go corrects budgets even when the store has lost a ticket's
// record. claims.go lets a node tell the others that part of a budget's usage is only reserved.
package redeem

import (
	"context"
	"errors"
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/failover"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/storestack"
	"github.com/weirhq/weir/internal/limit/ticket"
)

// Redeemer finishes and renews tickets on one node. It is safe for concurrent use.
type Redeemer struct {
	stores   *storestack.Stack
	failover *failover.Manager
	finished finishedTickets
}

// New returns a Redeemer for the tickets in stores. manager is nil if the store cannot fail.
func New(stores *storestack.Stack, manager *failover.Manager) *Redeemer {
	return &Redeemer{stores: stores, failover: manager}
}

// Result says what a call to Finish did.
type Result uint8

const (
	// Failed means that Finish returned an error.
	Failed Result = iota
	// Finished means that this call closed the ticket.
	Finished
	// Repeated means that an earlier call had closed the ticket, so nothing changed.
	Repeated
	// PermitsFreed means that the ticket's permits are free, but that it stays open for a later
	// finish with the real usage.
	PermitsFreed
)

// Finish frees the ticket's permits, and corrects its charges by usage. It overwrites t.Charges,
// and blocks until the store responds. Its error is a decision.InvalidError,
// decision.ErrTicketGone, decision.ErrStoreUnavailable, or the context's error.
func (r *Redeemer) Finish(
	ctx context.Context,
	t *ticket.Ticket,
	id store.TicketID,
	usage decision.Usage,
) (Result, error) {
	made, owed := t.MadeAndOwed()
	step, err := t.FinishStep(id, usage)
	if err != nil {
		return Failed, decision.InvalidError{Cause: err}
	}
	if t.IsLocal {
		err = r.apply(ctx, step, true)
	} else {
		err = r.finishInStore(ctx, step, usage.FirstSince)
	}
	if errors.Is(err, decision.ErrTicketFinished) {
		return Repeated, nil
	}
	if err != nil {
		return Failed, err
	}
	if r.failover != nil {
		r.failover.CorrectLastSeen(made, t.IsLocal)
	}
	if step.Ticket.Action != store.Finish {
		return PermitsFreed, nil
	}
	if t.IsLocal {
		r.failover.CorrectDebts(owed, t.Issued)
	}
	return Finished, nil
}

// Renew restarts the lifetime of the ticket's permits, and keeps its record for life microseconds.
// It returns how soon the ticket must next be finished or renewed, and blocks until the store
// responds. Its error is one of the ticket errors of package decision, or the context's error.
func (r *Redeemer) Renew(ctx context.Context, t *ticket.Ticket, id store.TicketID, life int64) (time.Duration, error) {
	hold := time.Duration(ticket.SpansOf(t.Charges).Hold) * time.Microsecond
	step := t.RenewStep(id)
	step.Ticket.Life = life
	if err := r.apply(ctx, step, t.IsLocal); err != nil {
		return hold, err
	}
	for i := range step.Charges {
		if t.Charges[i].Mode == store.Enforce && step.Charges[i].Outcome.Wait != 0 {
			return hold, decision.ErrPermitLapsed
		}
	}
	return hold, nil
}

// apply runs a finish or a renewal where the ticket's record is kept. It returns an error if the
// record is missing or already closed.
func (r *Redeemer) apply(ctx context.Context, step *store.Step, isLocal bool) (err error) {
	switch {
	case !isLocal:
		err = r.stores.Run(ctx, step)
	case r.failover == nil:
		return decision.ErrTicketGone
	default:
		err = r.failover.ApplyLocal(ctx, step)
	}
	switch {
	case err != nil:
		return err
	case step.Ticket.Found == store.TicketGone:
		return decision.ErrTicketGone
	case step.Ticket.Found == store.TicketFinished:
		return decision.ErrTicketFinished
	}
	return nil
}
