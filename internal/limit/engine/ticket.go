package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/carry"
)

// TicketWish says when a request wants a ticket. One that takes a permit or
// meets a count_if gets one unless it says never.
type TicketWish uint8

const (
	// TicketForUnits wants one if the cost names a unit other than requests.
	TicketForUnits TicketWish = iota
	// TicketAlways wants one in any case.
	TicketAlways
	// TicketIfNeeded says that the cost is final.
	TicketIfNeeded
	// TicketNever is for a way in that never learns when a request ends.
	TicketNever
)

// WishOf reads a request's two switches. Asking for a ticket wins.
func WishOf(ticket, final bool) TicketWish {
	switch {
	case ticket:
		return TicketAlways
	case final:
		return TicketIfNeeded
	}
	return TicketForUnits
}

// Microseconds.
const (
	// ticketLife is that of a ticket without permits, and the least of one with a charge to correct.
	ticketLife = 600e6
	// finishedLife is how long a finish can be repeated and still be recognised.
	finishedLife = 60e6
)

// Errors of Finish and Renew, besides InvalidError.
var (
	ErrTicketGone = errors.New(
		"the ticket has expired, was never issued, or was issued by another node while the store was down",
	)
	ErrTicketFinished   = errors.New("the ticket is already finished")
	ErrPermitLapsed     = errors.New("a permit of the ticket has lapsed; finish it to free the others")
	ErrStoreUnavailable = errors.New("the store is unavailable")
)

// Usage is what became of an admitted request.
type Usage struct {
	// Used corrects the estimate in the units that it names.
	Used []amount.Cost
	// Status is the response's, or 0 if unknown, which keeps a count_if charge.
	Status int
	// IsUnanswered says that the backend had the request, and failed to give a status. A count_if
	// that lists a success then takes it for a 503. Any other keeps its charge, or a caller who can
	// make failures time out would have them for free.
	IsUnanswered bool
	// PermitsOnly frees the permits, and leaves any estimate or count_if for a later finish.
	PermitsOnly bool
	// FirstSince is when the ticket was issued, if no earlier finish of it can have reached the store,
	// and is otherwise zero. Such a finish corrects budgets even if the ticket is lost or has expired.
	FirstSince time.Time
	// Latency and Outcome change no charge. They are for the observer.
	Latency time.Duration
	Outcome string
}

// KnownStatus gives an HTTP status as it is, and any other number as unknown.
func KnownStatus(status int) int {
	if status < 100 || status > 599 {
		return 0
	}
	return status
}

func (c *Call) wantsTicket() bool {
	return c.Ticket == TicketAlways ||
		c.Ticket == TicketForUnits &&
			slices.ContainsFunc(c.Costs, func(cost amount.Cost) bool { return cost.Unit != amount.Requests })
}

func termsOf(a *policy.Applied) chargeTerms {
	return chargeTerms{a.Limit.Unit, a.Limit.Decimals, a.Limit.CountIf}
}

func (c *Call) ticketLabels() *Labels {
	if c.IsWatched || !c.isObserved {
		return nil
	}
	return new(c.Labels())
}

func (c *Call) issueTicket() {
	t := ticket{charges: c.step.Charges, labels: c.ticketLabels()}
	needed := false
	for _, a := range c.owners {
		t.terms = append(t.terms, termsOf(a))
		needed = needed ||
			!a.Limit.Shadow && (c.Ticket == TicketAlways || a.Limit.Unit != amount.Requests || a.Limit.NeedsFinish())
	}
	c.step.Ticket = store.Ticket{Action: store.Open, Life: t.life(), Optional: !needed}
	c.ticket, c.step.Ticket.ID = t.encode()
	c.optional = !needed
}

// issueLocalTicket is for the emergency counters. After their charges come, as
// peeks, those that are owed to the store, so that a finish can correct the debt.
func (c *Call) issueLocalTicket(owed []int) {
	t := ticket{charges: slices.Clone(c.local.Charges), labels: c.ticketLabels(), isLocal: true}
	for _, i := range owed {
		t.charges = append(t.charges, c.step.Charges[i])
		t.charges[len(t.charges)-1].Mode = store.Peek
	}
	for _, i := range slices.Concat(c.local.from, owed) {
		t.terms = append(t.terms, termsOf(c.owners[i]))
	}
	_, life, _ := spans(c.step.Charges)
	c.local.Ticket = store.Ticket{
		Action:   store.Open,
		Life:     max(life, t.life()),
		Optional: c.optional || len(t.charges) == 0,
	}
	c.ticket, c.local.Ticket.ID = t.encode()
}

func (c *Call) hold() (time.Duration, bool) {
	hold, _, permits := spans(c.step.Charges)
	return micros(hold), permits
}

// spans gives how soon a ticket must be renewed to keep all its permits, and how
// long it lasts. Permits in shadow shorten neither.
func spans(charges []store.Charge) (hold, life int64, permits bool) {
	for i := range charges {
		if c := &charges[i]; c.Rule.Kind == algorithm.Permits {
			permits = true
			if c.Mode == store.Enforce {
				life = max(life, c.Rule.Period)
				if hold == 0 || c.Rule.Period < hold {
					hold = c.Rule.Period
				}
			}
		}
	}
	if life == 0 {
		return ticketLife, ticketLife, permits
	}
	return hold, life, permits
}

func (t *ticket) hasCorrections() bool {
	return slices.ContainsFunc(
		t.terms,
		func(c chargeTerms) bool { return c.unit != amount.Requests || len(c.countIf) > 0 },
	)
}

// life outlasts the permits, whose lapse must not lose what was really used.
func (t *ticket) life() int64 {
	_, life, _ := spans(t.charges)
	if t.hasCorrections() {
		return max(life, ticketLife)
	}
	return life
}

// Finish frees a ticket's permits and corrects its charges. It does so once, and
// reports whether an earlier call already had. It is always safe to repeat.
func (e *Engine) Finish(ctx context.Context, text string, usage Usage) (repeated bool, err error) {
	text, err = e.splitTicket(text, &usage)
	if text == "" {
		return false, err
	}
	t, id, err := e.decodeTicket(text)
	if err != nil {
		return false, InvalidError{err}
	}
	made, owed := t.madeAndOwed()
	step, err := t.finishing(id, e.inTermsOf(&t, usage))
	if err != nil {
		return false, InvalidError{err}
	}
	if t.isLocal {
		err = e.redeem(ctx, step, true)
	} else {
		err = e.finishInStore(ctx, step, usage.FirstSince)
	}
	if errors.Is(err, ErrTicketFinished) {
		return true, nil
	}
	if err == nil && e.fallback != nil {
		e.correctSightings(made, t.isLocal)
	}
	if err != nil || step.Ticket.Action != store.Finish {
		return false, err
	}
	for i := range owed {
		e.fallback.owed.correct(&owed[i], extraUse(&owed[i]), e.clock())
	}
	if e.observer != nil && t.labels != nil {
		e.observer.Finished(*t.labels, usage)
	}
	return false, nil
}

// inTermsOf rounds usage up to a ticket's decimals, where its unit has gained some since.
func (e *Engine) inTermsOf(t *ticket, usage Usage) Usage {
	usage.Used = slices.Clone(usage.Used)
	for i, cost := range usage.Used {
		at := slices.IndexFunc(t.terms, func(terms chargeTerms) bool { return terms.unit == cost.Unit })
		if at < 0 {
			continue
		}
		then := t.terms[at].decimals
		now := e.Plan().Enforced.Decimals(cost.Unit)
		if parts, err := cost.In(now); err == nil && now > then {
			usage.Used[i].Amount = amount.Decimal{Digits: carry.Convert(parts, then-now), Decimals: then}
		}
	}
	return usage
}

// splitTicket redeems the part that a candidate in shadow added, and gives the rest, which may be empty.
func (e *Engine) splitTicket(text string, usage *Usage) (string, error) {
	text, added, hasTrial := strings.Cut(text, trialMark)
	if !hasTrial && text == "" {
		return "", InvalidError{errNotATicket}
	}
	if !hasTrial {
		return text, nil
	}
	t, id, err := e.decodeTicket(added)
	if err != nil {
		return "", InvalidError{err}
	}
	e.redeemTrial(t, id, usage)
	return text, nil
}

func (t *ticket) finishing(id store.TicketID, usage Usage) (*store.Step, error) {
	step := &store.Step{Charges: t.charges, Ticket: store.Ticket{Action: store.Finish, ID: id, Life: finishedLife}}
	if usage.PermitsOnly && t.hasCorrections() {
		step.Ticket.Action = store.Renew
		step.Ticket.Life = ticketLife
	}
	return step, t.settle(usage)
}

func (t *ticket) renewal(id store.TicketID) *store.Step {
	step := &store.Step{
		Charges: slices.Clone(t.charges),
		Ticket:  store.Ticket{Action: store.Renew, ID: id, Life: t.life()},
	}
	for i := range step.Charges {
		step.Charges[i].Mode = store.Peek
	}
	return step
}

// madeAndOwed divides the charges as issueLocalTicket wrote them. It comes before settle.
func (t *ticket) madeAndOwed() (made, owed []store.Charge) {
	if i := slices.IndexFunc(
		t.charges,
		func(c store.Charge) bool { return c.Mode == store.Peek },
	); t.isLocal &&
		i >= 0 {
		return t.charges[:i], t.charges[i:]
	}
	return t.charges, nil
}

// extraUse is what a correction adds to its estimate, which for a refund is below zero.
func extraUse(c *store.Charge) int64 {
	if c.Mode == store.Refund {
		return -c.Cost
	}
	return c.Cost
}

func (e *Engine) correctSightings(corrections []store.Charge, isLocal bool) {
	for i := range corrections {
		switch c := &corrections[i]; {
		case c.Cost == 0 || c.Outcome.Skipped || c.Outcome.Recalled || e.recalls(c):
		case !isLocal:
			e.fallback.seen.correct(c, e.clock())
		case c.Rule.Kind != algorithm.Permits && !c.Rule.IsBudget():
			e.fallback.seen.add(c, -extraUse(c))
		}
	}
}

// settle turns each charge into the refund or debt that corrects it.
func (t *ticket) settle(usage Usage) error {
	if usage.Status != KnownStatus(usage.Status) {
		return fmt.Errorf("%d is not an HTTP status", usage.Status)
	}
	if usage.PermitsOnly && (usage.Status != 0 || len(usage.Used) > 0) {
		return errors.New("permits_only cannot go with used or status")
	}
	for i := range t.charges {
		c := &t.charges[i]
		terms := &t.terms[i]
		used := c.Cost
		for _, cost := range usage.Used {
			if cost.Unit == terms.unit && c.Rule.Kind != algorithm.Permits {
				var err error
				used, err = cost.Against(c.Rule).In(terms.decimals)
				if err != nil {
					return err
				}
			}
		}
		if c.Rule.Kind == algorithm.Permits || !terms.counts(usage) {
			used = 0
		}
		if used > c.Cost {
			c.Mode = store.Force
			c.Cost = used - c.Cost
		} else {
			c.Mode = store.Refund
			c.Cost = c.Cost - used
		}
	}
	return nil
}

func (t *chargeTerms) counts(usage Usage) bool {
	lists := func(from, to int) bool {
		return slices.ContainsFunc(t.countIf, func(r policy.StatusRange) bool { return r.From <= to && from <= r.To })
	}
	status := usage.Status
	if usage.IsUnanswered && lists(200, 299) {
		status = 503
	}
	return status == 0 || len(t.countIf) == 0 || lists(status, status)
}

// Renew gives a ticket and its permits their whole time again, and returns how
// soon it must be finished or renewed next.
func (e *Engine) Renew(ctx context.Context, text string) (time.Duration, error) {
	text, err := e.splitTicket(text, nil)
	if text == "" {
		return micros(ticketLife), err
	}
	t, id, err := e.decodeTicket(text)
	if err != nil {
		return 0, InvalidError{err}
	}
	hold, _, _ := spans(t.charges)
	step := t.renewal(id)
	err = e.redeem(ctx, step, t.isLocal)
	for i := range step.Charges {
		if err == nil && t.charges[i].Mode == store.Enforce && step.Charges[i].Outcome.Wait != 0 {
			err = ErrPermitLapsed
		}
	}
	return micros(hold), err
}

func (e *Engine) redeem(ctx context.Context, step *store.Step, isLocal bool) (err error) {
	switch {
	case !isLocal:
		err = e.Apply(ctx, step)
	case e.fallback == nil:
		return ErrTicketGone
	default:
		err = e.fallback.local.Apply(ctx, step)
	}
	switch {
	case err != nil:
		return err
	case step.Ticket.Found == store.TicketGone:
		return ErrTicketGone
	case step.Ticket.Found == store.TicketFinished:
		return ErrTicketFinished
	}
	return nil
}
