package redis

import (
	"context"
	"sync"

	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/crossshard"
)

// severalLanes is what laneOfStep returns for a step that has charges in more than one lane.
const severalLanes = -1

func (s *Store) laneOf(c *store.Charge) int { return int(shardOf(&c.Key)) % len(s.lanes) }

func (s *Store) laneOfStep(step *store.Step) int {
	if len(s.lanes) == 1 {
		return 0
	}
	if len(step.Charges) == 0 {
		return int(step.Ticket.ID[0] % shardCount)
	}
	number := s.laneOf(&step.Charges[0])
	for i := 1; i < len(step.Charges); i++ {
		if s.laneOf(&step.Charges[i]) != number {
			return severalLanes
		}
	}
	return number
}

// applyAcrossLanes applies a step whose charges are in several lanes. It charges the counter with
// the longest key first. That counter has the fewest callers, so it is the likeliest to refuse, and
// a flood stops there without touching the counters that other callers share.
func (s *Store) applyAcrossLanes(ctx context.Context, step *store.Step) error {
	for i := range step.Charges {
		if c := &step.Charges[i]; c.Mode != store.Shadow && !step.Ticket.Action.Redeems() {
			if err := s.lanes[s.laneOf(c)].downError(); err != nil {
				return err
			}
		}
	}
	bounded, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	return crossshard.Apply(bounded, step, crossshard.Places{
		Of:    s.laneOf,
		Rank:  func(c *store.Charge) int { return len(c.Key.Bytes()) },
		Apply: func(ctx context.Context, lane int, part *store.Step) error { return s.lanes[lane].submit(ctx, part) },
	})
}

// applyTogether applies steps that each have one lane, in one batch for each server, and sets each
// step's Err. It blocks until all have a result.
func (s *Store) applyTogether(ctx context.Context, steps []*store.Step) {
	if len(s.lanes) == 1 {
		_ = s.lanes[0].submit(ctx, steps...) // each step gets the error too
		return
	}
	lanes := make([]*lane, 0, len(steps))
	isClear := true
	for _, step := range steps {
		l := s.lanes[s.laneOfStep(step)]
		lanes = append(lanes, l)
		isClear = isClear && l.isClear(step)
	}
	if !isClear {
		forEachGroup(steps, func(i int) *lane { return lanes[i] }, func(l *lane, steps []*store.Step) {
			_ = l.submit(ctx, steps...) // each step gets the error too
		})
		return
	}
	// A lane's steps stay together and in order, even if its route changes meanwhile.
	var routes [shardCount]*route
	for i, l := range s.lanes {
		routes[i] = l.route.Load()
	}
	routeOf := func(i int) *route { return routes[lanes[i].number] }
	forEachGroup(steps, routeOf, func(r *route, steps []*store.Step) {
		r.submit(ctx, steps...)
		s.resubmitRefused(ctx, steps)
	})
}

// resubmitRefused submits again those of a batch's steps that Redis has refused for now.
func (s *Store) resubmitRefused(ctx context.Context, steps []*store.Step) {
	var refused []*store.Step
	for _, step := range steps {
		if _, ok := asRefused(step); ok {
			refused = append(refused, step)
		}
	}
	if len(refused) > 0 {
		laneOf := func(i int) *lane { return s.lanes[s.laneOfStep(refused[i])] }
		forEachGroup(refused, laneOf, func(l *lane, steps []*store.Step) { l.resubmitIfRefused(ctx, steps) })
	}
}

// forEachGroup groups the steps by the key of each index, calls apply for all groups concurrently,
// and waits for the calls to return. There must be at least one step.
func forEachGroup[K comparable](steps []*store.Step, keyOf func(int) K, apply func(K, []*store.Step)) {
	first := keyOf(0)
	same := 1
	for same < len(steps) && keyOf(same) == first {
		same++
	}
	if same == len(steps) {
		apply(first, steps)
		return
	}
	groups := map[K][]*store.Step{}
	for i, step := range steps {
		groups[keyOf(i)] = append(groups[keyOf(i)], step)
	}
	var applying sync.WaitGroup
	for key, group := range groups {
		applying.Go(func() { apply(key, group) })
	}
	applying.Wait()
}
