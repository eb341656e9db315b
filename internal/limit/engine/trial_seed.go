package engine

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/carry"
)

const (
	// A shadow has reached every node this long after it began.
	spreadTime = 5e6
	// clockSlack is how far the control plane's clock may be ahead of the store's.
	clockSlack = 60e6
	// longestMemory keeps a mark's rule within what a bucket can count.
	longestMemory = float64(2 * 366 * 24 * time.Hour / time.Microsecond)
)

// seed is a step that copies live usage into a twin only if it can also take the
// key's mark, and so once among all nodes.
type seed struct {
	store.Step
	// peek finds the usage first, where the request did not show it.
	peek    *store.Step
	name    uint64
	charges [2]store.Charge
	// shift is how many decimals the twin has more than the live counter.
	shift int
}

// seed adds none after the longest that usage from before the shadow can count.
func (t *trial) seed(j *job, c *Call, charge *store.Charge, own *twin) {
	rule := own.liveRule
	var live *store.Charge
	for i := range c.step.Charges {
		if met := &c.step.Charges[i]; met.Table.ID == own.live.ID && met.Key == charge.Key && !met.Outcome.Skipped {
			live, rule = met, j.engine.ownRule(met)
		}
	}
	memory := memoryOf(rule)
	if memory == 0 || c.Decision.ID.Time > t.since+memory+spreadTime {
		return
	}
	name := t.tally.nameOf(charge)
	if t.tally.isSeeded(name) {
		return
	}
	s := &seed{name: name, shift: own.shift}
	rules := t.seedRulesFor(rule)
	s.charges = [2]store.Charge{
		{Table: own.seeded, Key: charge.Key, Rule: &rules.once, Cost: 1},
		{Table: own.table, Key: charge.Key, Rule: &rules.roomy, Mode: store.Shadow},
	}
	if own.isCarried {
		s.charges[1].Rule = &t.seedRulesFor(charge.Rule).roomy
	}
	// A counter with nothing left may hold more than its rule allows, as after that was lowered.
	isFull := live != nil && own.liveRule != nil && live.Outcome.Remaining == 0 && !live.Outcome.Charged
	s.Charges = s.charges[:]
	j.seeds = append(j.seeds, s)
	if live == nil || isFull {
		s.peek = &store.Step{
			Charges: []store.Charge{{Table: own.live, Key: charge.Key, Rule: &rules.roomy, Mode: store.Peek}},
		}
		return
	}
	used := rule.Limit - live.Outcome.Remaining
	if live.Outcome.Charged {
		used -= live.Cost
	}
	s.charges[1].Cost = carry.Convert(max(used, 0), s.shift)
}

// seedRules are those of the mark, and of the copy, which always fits.
type seedRules struct{ once, roomy algorithm.Rule }

// seedRulesFor shares them, since a batch for Redis spells out each rule that it has.
func (t *trial) seedRulesFor(live *algorithm.Rule) *seedRules {
	if known, ok := t.seedRules.Load(*live); ok {
		return known.(*seedRules)
	}
	// Under the live rule, a bucket drains at the old rate until its next charge, as it would if the candidate were enforced.
	r := &seedRules{
		algorithm.NewBucket(algorithm.TokenBucket, 1, memoryOf(live)+spreadTime+clockSlack),
		*live.Widened(),
	}
	r.once.Limit = 1
	t.seedRules.Store(*live, r)
	return r
}

// firstSeeds gives each key the seed of its first job. A later one has the jobs before it in its usage, which would count twice.
func firstSeeds(jobs []*job) (seeds []*seed) {
	byName := map[uint64]*seed{}
	for _, j := range jobs {
		for i, s := range j.seeds {
			if byName[s.name] == nil {
				byName[s.name] = s
				seeds = append(seeds, s)
			}
			j.seeds[i] = byName[s.name]
		}
	}
	return seeds
}

func (e *Engine) plant(ctx context.Context, seeds []*seed) {
	var peeks, copies []*store.Step
	for _, s := range seeds {
		if s.peek != nil {
			peeks = append(peeks, s.peek)
		}
	}
	if peeks != nil {
		e.store.ApplyEach(ctx, peeks)
	}
	for _, s := range seeds {
		if s.takePeek() {
			copies = append(copies, &s.Step)
		}
	}
	if copies != nil {
		e.store.ApplyEach(ctx, copies)
	}
}

// takePeek reports whether the seed can go ahead.
func (s *seed) takePeek() bool {
	if s.peek == nil {
		return true
	}
	s.Err = s.peek.Err
	s.charges[1].Cost = carry.Convert(algorithm.MaxAmount-s.peek.Charges[0].Outcome.Remaining, s.shift)
	return s.Err == nil
}

// memoryOf is 0 for permits and turns, which soon pass and cannot be copied as an amount.
func memoryOf(r *algorithm.Rule) int64 {
	switch {
	case r == nil || r.Closed || r.Kind == algorithm.Permits || r.Kind == algorithm.LeakyBucket:
		return 0
	case r.Kind == algorithm.TokenBucket:
		return int64(min(float64(r.Limit+1)*float64(r.Den)/float64(r.Num), longestMemory)) + 1
	case r.Kind == algorithm.SlidingWindow:
		return 2 * r.Period
	}
	return r.Period + r.Period/16 // a calendar's day or month may be longer
}
