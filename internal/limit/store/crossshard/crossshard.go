// Package crossshard applies a step whose counters are in several places, and so
// cannot change at one instant. It charges one place after another, and takes
// the charges back if a later one refuses. Meanwhile they may deny another
// request, and they never admit one.
package crossshard

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"sync"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// Places says where counters are.
type Places struct {
	// Of numbers a charge's place. It must depend only on the counter, since each
	// place keeps its own record of a ticket.
	Of func(*store.Charge) int
	// Rank is higher for a charge whose place should go sooner.
	Rank func(*store.Charge) int
	// Apply must end by itself, whatever its context.
	Apply func(ctx context.Context, place int, part *store.Step) error
}

// part is one place's share of a step.
type part struct {
	store.Step
	place int
	// from has each charge's index in the whole.
	from []int
	// rank is below zero if no charge can refuse.
	rank int
	// matters is false if every charge is in shadow.
	matters bool
}

// Apply is store.Store's.
func Apply(ctx context.Context, step *store.Step, places Places) error {
	parts := split(step, places)
	var err error
	charged := 0
	admitted := true
	next := 0
	for ; next < len(parts) && parts[next].rank >= 0 && admitted && err == nil; next++ {
		p := &parts[next]
		if isLast := next+1 == len(parts) || parts[next+1].rank < 0; !isLast && p.Ticket.Action == store.NoTicket {
			p.Ticket.Action = store.Try
			_, _ = rand.Read(p.Ticket.ID[:]) // it never fails
		}
		err = places.Apply(ctx, p.place, &p.Step)
		if err == nil {
			admitted = p.Admitted()
			if admitted {
				charged++
			}
		}
	}
	if err != nil {
		// The caller must not wait a second time.
		if charged > 0 {
			err = store.MaybeApplied(err)
			go all(parts[:charged], func(p *part) { p.undo(ctx, places) })
		}
		return err
	}
	if admitted {
		all(parts[next:], func(p *part) { p.Err = places.Apply(ctx, p.place, &p.Step) })
	} else {
		refuse(ctx, parts, charged, places)
	}
	return join(step, parts, admitted)
}

func split(step *store.Step, places Places) []part {
	parts := make([]part, 0, len(step.Charges))
	for i := range step.Charges {
		c := &step.Charges[i]
		place := places.Of(c)
		n := slices.IndexFunc(parts, func(p part) bool { return p.place == place })
		if n < 0 {
			n = len(parts)
			parts = append(parts, part{Step: store.Step{Ticket: step.Ticket}, place: place, rank: -1})
		}
		p := &parts[n]
		p.Charges = append(p.Charges, *c)
		p.from = append(p.from, i)
		p.matters = p.matters || c.Mode != store.Shadow
		if c.Mode == store.Enforce {
			p.rank = max(p.rank, places.Rank(c))
		}
		if step.Ticket.Action == store.Undo {
			p.Receipts = append(p.Receipts, step.Receipts[i])
		}
	}
	slices.SortStableFunc(parts, func(a, b part) int { return cmp.Compare(b.rank, a.rank) })
	return parts
}

// all works on the parts at once.
func all(parts []part, work func(*part)) {
	if len(parts) == 0 {
		return
	}
	var others sync.WaitGroup
	for i := range parts[1:] {
		others.Go(func() { work(&parts[1+i]) })
	}
	work(&parts[0])
	others.Wait()
}

// refuse takes back the parts before the one that refused, and only judges those
// after it, since the answer needs the longest wait of all.
func refuse(ctx context.Context, parts []part, refuser int, places Places) {
	for i := range parts {
		parts[i].rank = cmp.Compare(i, refuser)
	}
	all(parts, func(p *part) {
		if p.rank < 0 {
			p.undo(ctx, places)
		} else if p.rank > 0 {
			p.Ticket = store.Ticket{}
			for i := range p.Charges {
				if c := &p.Charges[i]; c.Mode < store.Peek {
					c.Mode = store.Peek
				}
			}
			p.Err = places.Apply(ctx, p.place, &p.Step)
		}
	})
}

// undo is sent even if the caller has gone, and only once: if it is lost, the charges stand.
func (p *part) undo(ctx context.Context, places Places) {
	back := store.Step{Charges: slices.Clone(p.Charges), Ticket: p.Ticket, Receipts: p.Receipts}
	back.Ticket.Action = store.Undo
	if p.Ticket.Action == store.Open {
		back.Ticket.Action = store.Finish
		back.Ticket.Life = 1
	}
	for i := range back.Charges {
		c := &back.Charges[i]
		if c.Mode >= store.Peek {
			c.Cost = 0
		}
		c.Mode = store.Refund
	}
	done := make(chan error, 1)
	go func() { done <- places.Apply(context.WithoutCancel(ctx), p.place, &back) }()
	var err error
	select {
	case err = <-done:
	case <-ctx.Done():
		err = ctx.Err()
	}
	for i := range p.Charges {
		if outcome := &p.Charges[i].Outcome; outcome.Charged && p.Charges[i].Mode < store.Peek {
			outcome.Charged = false
			outcome.Delay = 0
			if err == nil {
				outcome.Remaining = back.Charges[i].Outcome.Remaining
				outcome.Reset = back.Charges[i].Outcome.Reset
			}
		}
	}
}

// join gives the step its parts' results. A part that failed is left out if it
// could not have changed the answer.
func join(step *store.Step, parts []part, admitted bool) error {
	step.Now = 0
	step.Ticket.Found = store.TicketGone
	tried := step.Ticket.Action == store.Try && admitted
	if tried {
		step.Receipts = make([]algorithm.Receipt, len(step.Charges))
	}
	for i := range parts {
		p := &parts[i]
		if p.Err != nil && p.matters && admitted {
			if slices.ContainsFunc(parts, func(p part) bool { return !errors.Is(p.Err, store.ErrNotApplied) }) {
				return store.MaybeApplied(p.Err)
			}
			return p.Err
		}
		for n, from := range p.from {
			c := &step.Charges[from]
			c.Outcome = p.Charges[n].Outcome
			if p.Err != nil {
				c.Outcome = store.Outcome{Remaining: c.Rule.Limit, Recalled: true}
			} else if tried {
				step.Receipts[from] = p.Receipts[n]
			} else if step.Ticket.Action == store.Renew && p.Ticket.Found == store.TicketGone && c.Rule.Kind == algorithm.Permits {
				c.Outcome.Wait = algorithm.Never
			}
		}
		if p.Err == nil {
			step.Now = max(step.Now, p.Now)
			step.Ticket.Found = min(step.Ticket.Found, p.Ticket.Found)
		}
	}
	return nil
}
