package engine

import (
	"context"
	"encoding/hex"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/limit/store"
)

// maxFinished is half of the most finishes that a node remembers.
const maxFinished = 100_000

// finishedTickets remembers the tickets whose finish corrected a budget. The store's own record
// of that can be lost, while the correction is restored. It is safe for concurrent use.
type finishedTickets struct {
	mu            sync.Mutex
	recent, older map[store.TicketID]bool
	since         time.Time
}

func (f *finishedTickets) add(id store.TicketID) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.recent) >= maxFinished || time.Since(f.since) > micros(ticketLife) {
		f.recent, f.older, f.since = map[store.TicketID]bool{}, f.recent, time.Now()
	}
	f.recent[id] = true
}

func (f *finishedTickets) has(id store.TicketID) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.recent[id] || f.older[id]
}

// budgetCorrections picks those of a finish that change a budget which outlives the store.
func (e *Engine) budgetCorrections(finish *store.Step) (corrections []store.Charge) {
	for i := range finish.Charges {
		if c := &finish.Charges[i]; c.Cost > 0 && e.recalls(c) {
			corrections = append(corrections, *c)
		}
	}
	return corrections
}

// finishInStore redeems a ticket that the store issued. If the store may have lost the ticket, or
// this finish is known to be its first, what was used of budgets beyond the estimate is charged even
// if the ticket is gone.
func (e *Engine) finishInStore(ctx context.Context, finish *store.Step, firstSince time.Time) error {
	corrections := e.budgetCorrections(finish)
	id := finish.Ticket.ID
	if len(corrections) == 0 {
		return e.redeem(ctx, finish, false)
	}
	if e.mayHaveLostTickets() {
		if e.fallback.finished.has(id) {
			return ErrTicketFinished
		}
		// While a ticket that is gone can be charged, one that is finished must not be gone.
		finish.Ticket.Life = ticketLife
	}
	err := e.redeem(ctx, finish, false)
	isGone := errors.Is(err, ErrTicketGone)
	isFirst := !firstSince.IsZero()
	additions := slices.DeleteFunc(
		slices.Clone(corrections),
		func(c store.Charge) bool { return c.Mode != store.Force },
	)
	if isGone && len(additions) > 0 && (isFirst || e.mayHaveLostTickets()) {
		err = e.chargeLostTicket(ctx, id, additions)
	} else if isGone && isFirst {
		err = nil
	}
	if isGone && isFirst && err == nil {
		e.refundLostTicket(ctx, corrections, firstSince)
	}
	if err == nil {
		e.fallback.finished.add(id)
	}
	return err
}

// refundLostTicket sends each refund at most once. With no receipt a refund goes to the current
// window, so one whose window has ended is left out.
func (e *Engine) refundLostTicket(ctx context.Context, corrections []store.Charge, issued time.Time) {
	for _, c := range corrections {
		if c.Mode == store.Refund && c.Rule.WindowEnd(issued.UnixMicro()) == c.Rule.WindowEnd(e.clock()) {
			_ = e.applyOn(ctx, e.storeOf(&c), &store.Step{Charges: []store.Charge{c}}) // The estimate then stands.
		}
	}
}

// mayHaveLostTickets reports whether a ticket from before the last loss could still be open.
func (e *Engine) mayHaveLostTickets() bool {
	return time.Since(e.durable.LostAt()) < micros(ticketLife)
}

// chargeLostTicket makes each addition once, however many nodes are asked to.
func (e *Engine) chargeLostTicket(ctx context.Context, id store.TicketID, additions []store.Charge) error {
	// The loss may have been noticed only during the redemption.
	if e.fallback.finished.has(id) {
		return ErrTicketFinished
	}
	outcome := ErrTicketFinished
	for _, addition := range additions {
		step := chargingOnce(addition, "lost-ticket", hex.EncodeToString(id[:]), 2*ticketLife)
		if err := e.applyOn(ctx, e.storeOf(&addition), step); err != nil {
			return err
		}
		if step.Admitted() {
			outcome = nil
		}
	}
	return outcome
}
