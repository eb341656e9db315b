package region

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/crossshard"
)

// A place says which region decides a counter. It is an index into Store.peers, or one of these.
const (
	// here is this node's own region.
	here = -1
	// nowhere is a region in which this node has no peer.
	nowhere = -2
)

// maxStepCharges is the most charges in a step from another region.
const maxStepCharges = 1000

func (s *Store) placeOf(c *store.Charge) int { return s.placeOfRegion(c.Table.Home()) }

func (s *Store) placeOfRegion(region string) int {
	if region == "" || region == s.name {
		return here
	}
	if i := slices.IndexFunc(s.peers, func(p *peer) bool { return p.name == region }); i >= 0 {
		return i
	}
	return nowhere
}

// HasRemoteCounter reports whether any of the step's counters has its home in another region.
func (s *Store) HasRemoteCounter(step *store.Step) bool {
	return slices.ContainsFunc(step.Charges, func(c store.Charge) bool { return s.placeOf(&c) != here })
}

// Apply implements store.Store. It charges split limits against this region's share, and blocks for
// an HTTP call if a counter's home is another region. This region's counters go first, since a
// local charge is the quicker to undo. Apply fails at once if an enforced counter's home is known
// to be down.
func (s *Store) Apply(ctx context.Context, step *store.Step) error {
	if !s.HasRemoteCounter(step) {
		return s.applyHere(ctx, step)
	}
	for i := range step.Charges {
		c := &step.Charges[i]
		if c.Mode == store.Enforce && s.placeOf(c) >= 0 {
			if err := s.peers[s.placeOf(c)].downError(); err != nil {
				return err
			}
		}
	}
	return crossshard.Apply(ctx, step, crossshard.Places{
		Of:   s.placeOf,
		Rank: func(c *store.Charge) int { return len(s.peers) - s.placeOf(c) },
		Apply: func(ctx context.Context, place int, part *store.Step) error {
			switch place {
			case here:
				return s.applyHere(ctx, part)
			case nowhere:
				home := part.Charges[0].Table.Home()
				return store.NotApplied(fmt.Errorf("this node has no peer in region %.64q", home))
			}
			return s.peers[place].apply(ctx, part)
		},
	})
}

// ApplyEach implements store.Store. Consecutive steps that the same other region decides alone are
// sent to it in one call.
func (s *Store) ApplyEach(ctx context.Context, steps []*store.Step) {
	for len(steps) > 0 {
		place := s.placeOfStep(steps[0])
		n := 1
		for place != nowhere && n < min(len(steps), maxStepsInCall) && s.placeOfStep(steps[n]) == place {
			n++
		}
		switch place {
		case here:
			s.applyEachHere(ctx, steps[:n])
		case nowhere:
			steps[0].Err = s.Apply(ctx, steps[0])
		default:
			s.peers[place].applyEach(ctx, steps[:n])
		}
		steps = steps[n:]
	}
}

// placeOfStep returns the place of all the step's counters, or nowhere if they are in several
// places.
func (s *Store) placeOfStep(step *store.Step) int {
	place := here
	for i := range step.Charges {
		next := s.placeOf(&step.Charges[i])
		if i == 0 {
			place = next
		} else if next != place {
			return nowhere
		}
	}
	return place
}

// sentStep is a store.Step as it is sent to the home region of its counters.
type sentStep struct {
	Charges  []byte
	Ticket   store.Ticket
	Receipts []algorithm.Receipt `json:",omitempty"`
}

// doneStep is the home region's result for one sentStep.
type doneStep struct {
	Outcomes []store.Outcome
	Found    store.TicketStatus
	Receipts []algorithm.Receipt `json:",omitempty"`
	Now      int64

	Failed, Overloaded, NotApplied bool
}

func (p *peer) apply(ctx context.Context, step *store.Step) error {
	p.applyEach(ctx, []*store.Step{step})
	return step.Err
}

// applyEach sends the steps to the region in one call, and sets the outcomes or the Err of each.
func (p *peer) applyEach(ctx context.Context, steps []*store.Step) {
	var m peerRequest
	for _, step := range steps {
		sent := sentStep{Ticket: step.Ticket}
		for i := range step.Charges {
			sent.Charges = step.Charges[i].Pack(sent.Charges)
		}
		if step.Ticket.Action == store.Undo {
			sent.Receipts = step.Receipts
		}
		m.Steps = append(m.Steps, sent)
	}
	result := peerResponse{}
	err := p.downError()
	if err == nil {
		result, err = p.call(ctx, m)
	}
	for i, step := range steps {
		step.Err = err
		if err == nil {
			step.Err = result.Steps[i].fill(step, p.name)
		}
	}
}

// fill copies the result into the step, and returns the step's error.
func (d *doneStep) fill(step *store.Step, region string) error {
	err := fmt.Errorf("the store of region %s is unavailable", region)
	if d.Overloaded {
		err = store.ErrOverloaded
	}
	if d.NotApplied {
		return store.NotApplied(err)
	}
	if d.Failed || len(d.Outcomes) != len(step.Charges) {
		return err
	}
	for i := range step.Charges {
		step.Charges[i].Outcome = d.Outcomes[i]
	}
	step.Ticket.Found = d.Found
	step.Now = d.Now
	step.Receipts = d.Receipts
	if step.Ticket.Action == store.Try && step.Admitted() && len(d.Receipts) != len(step.Charges) {
		return err
	}
	return nil
}

var errBadStep = errors.New("a step is malformed, or has a counter whose home is not this region")

// applyForPeer applies steps that another region sent, and returns their results. If it returns an
// error, it has applied none.
func (s *Store) applyForPeer(ctx context.Context, sent []sentStep) ([]doneStep, error) {
	steps := make([]*store.Step, len(sent))
	for i := range sent {
		steps[i] = s.unpackStep(&sent[i])
		if steps[i] == nil {
			return nil, errBadStep
		}
	}
	s.local.ApplyEach(ctx, steps)
	done := make([]doneStep, len(steps))
	for i, step := range steps {
		done[i] = doneStep{
			Found:      step.Ticket.Found,
			Receipts:   step.Receipts,
			Now:        step.Now,
			Failed:     step.Err != nil,
			Overloaded: errors.Is(step.Err, store.ErrOverloaded),
			NotApplied: errors.Is(step.Err, store.ErrNotApplied),
		}
		for _, c := range step.Charges {
			done[i].Outcomes = append(done[i].Outcomes, c.Outcome)
		}
	}
	return done, nil
}

// unpackStep decodes a step from another region. It returns nil if the step is malformed, or has a
// counter whose home is not this region.
func (s *Store) unpackStep(sent *sentStep) *store.Step {
	step := &store.Step{Ticket: sent.Ticket, Receipts: sent.Receipts}
	for r := binenc.NewReader(sent.Charges); r.More(); {
		c, ok := s.unpacker.Charge(r)
		if !ok || c.Table.Home() != s.name || c.Otherwise && len(step.Charges) == 0 ||
			len(step.Charges) == maxStepCharges {
			return nil
		}
		step.Charges = append(step.Charges, c)
	}
	t := &step.Ticket
	if t.Action > store.Undo || t.Life < 0 || t.Life > algorithm.MaxAmount ||
		t.Action == store.Undo && len(step.Receipts) != len(step.Charges) {
		return nil
	}
	return step
}
