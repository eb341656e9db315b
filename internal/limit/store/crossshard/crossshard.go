// Package crossshard applies a step whose counters are in several places, such as the shards of a
// Redis Cluster, and so cannot change atomically. It charges one place after another, and refunds
// the charges if a later place refuses. Until that refund, the charges may deny another request,
// but they never cause one to be admitted.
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

// Places says where counters are, and how to reach each place.
type Places struct {
	// Of returns the number of a charge's place. It must depend only on the counter, since each
	// place keeps its own record of a ticket.
	Of func(*store.Charge) int
	// Rank orders the places: the place of the Enforce charge with the highest rank is charged
	// first. A rank must not be negative.
	Rank func(*store.Charge) int
	// Apply applies a part of the step at one place. It is called concurrently, and must return in
	// bounded time even if its context never ends.
	Apply func(ctx context.Context, place int, part *store.Step) error
}

// part is one place's share of a step.
type part struct {
	store.Step
	place int
	// from lists the index of each of the part's charges in the whole step.
	from []int
	// rank is the highest rank among the part's Enforce charges. It is below zero if the part has
	// none, and so cannot refuse.
	rank int
	// matters is false if every charge of the part has the mode store.Shadow, so that a failure of
	// the part can be ignored.
	matters bool
}

// Apply applies the step across its places and fills in its results, as store.Store.Apply does. It
// applies the parts that can refuse one after another, and then the others concurrently. It blocks
// until the results are known. If a place that could refuse fails, the earlier charges are refunded
// in the background.
func Apply(ctx context.Context, step *store.Step, places Places) error {
	parts := split(step, places)
	var err error
	charged := 0
	admitted := true
	next := 0
	for ; next < len(parts) && parts[next].rank >= 0 && admitted && err == nil; next++ {
		p := &parts[next]
		// A later part may refuse, and undoing this part then needs its receipts.
		isLast := next+1 == len(parts) || parts[next+1].rank < 0
		if !isLast && p.Ticket.Action == store.NoTicket {
			p.Ticket.Action = store.Try
			_, _ = rand.Read(p.Ticket.ID[:]) // rand.Read never fails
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
		// Undo in the background, so that the caller does not wait for a second timeout.
		if charged > 0 {
			err = store.MaybeApplied(err)
			go forEachConcurrently(parts[:charged], func(p *part) { p.undo(ctx, places) })
		}
		return err
	}
	if admitted {
		forEachConcurrently(parts[next:], func(p *part) { p.Err = places.Apply(ctx, p.place, &p.Step) })
	} else {
		refuse(ctx, parts, charged, places)
	}
	return join(step, parts, admitted)
}

// split divides a step into one part for each place, in descending order of rank.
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

// forEachConcurrently calls work for all the parts concurrently, and waits for the calls to return.
func forEachConcurrently(parts []part, work func(*part)) {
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

// refuse refunds the parts before the part that refused. It also peeks at the later parts, without
// charging them, since the response needs the longest wait of all.
func refuse(ctx context.Context, parts []part, refuser int, places Places) {
	// From here on, rank says whether a part came before or after the part that refused.
	for i := range parts {
		parts[i].rank = cmp.Compare(i, refuser)
	}
	forEachConcurrently(parts, func(p *part) {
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

// undo refunds the part's charges and corrects their outcomes. The refund is sent even if the
// caller has gone, and only once. If it is lost, the charges stand.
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
		outcome := &p.Charges[i].Outcome
		if outcome.Charged && p.Charges[i].Mode < store.Peek {
			outcome.Charged = false
			outcome.Delay = 0
			if err == nil {
				outcome.Remaining = back.Charges[i].Outcome.Remaining
				outcome.Reset = back.Charges[i].Outcome.Reset
			}
		}
	}
}

// join copies the parts' results into the step. It ignores the failure of a part that could not
// have changed the verdict, and returns any other failure.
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
			renewedTooLate := step.Ticket.Action == store.Renew && p.Ticket.Found == store.TicketGone
			switch {
			case p.Err != nil:
				c.Outcome = store.Outcome{Remaining: c.Rule.Limit, Recalled: true}
			case tried:
				step.Receipts[from] = p.Receipts[n]
			case renewedTooLate && c.Rule.Kind == algorithm.Permits:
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
