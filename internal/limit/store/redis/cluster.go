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

// applyByLane sends each lane its steps in one batch, waits for all the lanes, and sets each
// step's Err.
func (s *Store) applyByLane(ctx context.Context, steps []*store.Step) {
	byLane := map[int][]*store.Step{}
	for _, step := range steps {
		lane := s.laneOfStep(step)
		byLane[lane] = append(byLane[lane], step)
	}
	var sending sync.WaitGroup
	for lane, steps := range byLane {
		sending.Go(func() {
			err := s.lanes[lane].submit(ctx, steps...)
			for _, step := range steps {
				step.Err = err
			}
		})
	}
	sending.Wait()
}
