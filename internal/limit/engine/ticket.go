package engine

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/redeem"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/ticket"
)

// Finish frees a ticket's permits, and corrects its charges by usage. It blocks until the store
// responds. Only the first finish of a ticket has an effect, so it is always safe to call Finish
// again; repeated then reports true.
//
// The error is a decision.InvalidError, decision.ErrTicketGone, decision.ErrStoreUnavailable, or
// the context's error. After a decision.InvalidError no counter has changed, not even in shadow.
func (e *Engine) Finish(ctx context.Context, text string, usage decision.Usage) (repeated bool, err error) {
	live, added, err := e.splitTicket(text)
	if err != nil {
		return false, err
	}
	if live != "" {
		repeated, err = e.finishLive(ctx, live, usage)
	}
	if _, isInvalid := errors.AsType[decision.InvalidError](err); isInvalid {
		return false, err
	}
	if trial := e.Plan().trial; trial != nil && added != nil {
		trial.Finish(&added.Ticket, added.id, usage)
	}
	return repeated, err
}

// finishLive finishes the part of a ticket that the deciding policy issued.
func (e *Engine) finishLive(ctx context.Context, live string, usage decision.Usage) (repeated bool, err error) {
	t, id, err := e.tickets.Decode(live)
	if err != nil {
		return false, decision.InvalidError{Cause: err}
	}
	rounded := usage
	rounded.Used = t.RoundUp(usage.Used, e.Plan().Enforced.Policy)
	result, err := e.redeemer.Finish(ctx, &t, id, rounded)
	if result == redeem.Finished && e.observer != nil && t.Labels != nil {
		e.observer.Finished(*t.Labels, usage)
	}
	return result == redeem.Repeated, err
}

// Settle is like Finish, for a usage that comes from outside the program. It first checks the
// usage for misspelled units, as Decide checks a request. After a decision.InvalidError the ticket
// is still open.
func (e *Engine) Settle(ctx context.Context, text string, usage decision.Usage) (repeated bool, err error) {
	unitsInTicket := func() []string { return unitsOf(&e.tickets, text) }
	if err := e.units.checkUsed(e.Plan(), usage.Used, unitsInTicket); err != nil {
		return false, decision.InvalidError{Cause: err}
	}
	return e.Finish(ctx, text, usage)
}

// Renew restarts the lifetime of a ticket and its permits, and returns how soon the ticket must
// next be finished or renewed. It blocks until the store responds. It can fail as Finish does, and
// also with decision.ErrTicketFinished or decision.ErrPermitLapsed.
func (e *Engine) Renew(ctx context.Context, text string) (time.Duration, error) {
	return e.renew(ctx, text, (*ticket.Ticket).Life)
}

// Prolong is like Renew, for a ticket whose request had Prolongs. Renew would shorten the life of such
// a ticket's record.
func (e *Engine) Prolong(ctx context.Context, text string) (time.Duration, error) {
	return e.renew(ctx, text, (*ticket.Ticket).ProlongedLife)
}

// renew renews a ticket, and keeps the record of its enforced part for as long as lifeOf says.
func (e *Engine) renew(ctx context.Context, text string, lifeOf func(*ticket.Ticket) int64) (time.Duration, error) {
	live, added, err := e.splitTicket(text)
	if trial := e.Plan().trial; trial != nil && added != nil {
		trial.Renew(&added.Ticket, added.id)
	}
	if live == "" {
		return micros(ticket.DefaultLife), err
	}
	t, id, err := e.tickets.Decode(live)
	if err != nil {
		return 0, decision.InvalidError{Cause: err}
	}
	return e.redeemer.Renew(ctx, &t, id, lifeOf(&t))
}

// shadowTicket is the part of a ticket that a policy in shadow added for its own, separate
// counters.
type shadowTicket struct {
	ticket.Ticket
	id store.TicketID
}

// splitTicket returns the text of the part of a ticket that the deciding policy issued, and the
// decoded part that a policy in shadow added. Either part may be missing. If the text is empty or
// its shadow part is malformed, splitTicket returns only a decision.InvalidError.
func (e *Engine) splitTicket(text string) (live string, added *shadowTicket, err error) {
	if text == "" {
		return "", nil, decision.InvalidError{Cause: ticket.ErrMalformed}
	}
	live, addedText, hasAdded := strings.Cut(text, ticket.ShadowMark)
	if !hasAdded {
		return live, nil, nil
	}
	t, id, err := e.tickets.Decode(addedText)
	if err != nil {
		return "", nil, decision.InvalidError{Cause: err}
	}
	return live, &shadowTicket{t, id}, nil
}

// unitsOf lists the units of a ticket's charges, including those that a policy in shadow added. It
// skips a malformed part of the ticket, which Finish reports.
func unitsOf(decoder *ticket.Decoder, text string) (units []string) {
	live, added, _ := strings.Cut(text, ticket.ShadowMark)
	for _, part := range [...]string{live, added} {
		t, _, _ := decoder.Decode(part)
		for _, terms := range t.Terms {
			units = append(units, terms.Unit)
		}
	}
	return units
}

// Claim tells all nodes that what a ticket has charged to budgets is only reserved, until Unclaim
// or for 10 minutes. It blocks for one call to the store for each budget, and ignores failures.
func (e *Engine) Claim(ctx context.Context, text string) {
	live, _, _ := strings.Cut(text, ticket.ShadowMark)
	if t, _, err := e.tickets.Decode(live); err == nil {
		e.redeemer.Claim(ctx, live, &t)
	}
}

// Unclaim ends a ticket's Claim, and blocks as Claim does. It may be called more than once, and
// after a restart.
func (e *Engine) Unclaim(ctx context.Context, text string) {
	live, _, _ := strings.Cut(text, ticket.ShadowMark)
	if t, _, err := e.tickets.Decode(live); err == nil {
		e.redeemer.Unclaim(ctx, live, &t)
	}
}

// IsClaimed reports whether any node has a Claim on the applied limit's counter. It blocks for one
// call to the store, and reports false if that call fails.
func (e *Engine) IsClaimed(ctx context.Context, a *policy.Applied) bool {
	return e.redeemer.IsClaimed(ctx, a)
}
