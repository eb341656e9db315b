package shadow

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/carry"
)

const (
	// spreadTime is how long a new trial may take to reach every node, in microseconds.
	spreadTime = 5e6
	// clockSlack is how far the control plane's clock may be ahead of the store's, in microseconds.
	clockSlack = 60e6
	// longestMemory caps the result of memoryOf. That result sets the period of a token bucket
	// (seedRules.once), which cannot be arbitrarily long.
	longestMemory = float64(2 * 366 * 24 * time.Hour / time.Microsecond)
)

// seed is a step that copies a live counter's usage into its shadow counter. The step also charges
// a mark, a counter that admits only one charge, so only one node's copy takes effect.
type seed struct {
	store.Step
	// peek reads the live usage before the copy. It is nil if the request's own charge showed the
	// usage.
	peek *store.Step
	// hash identifies the shadow counter in the tally.
	hash uint64
	// charges holds the charge on the mark, which lets the step succeed only once, and then the
	// charge that copies the usage.
	charges [2]store.Charge
	// shift is how many more decimals the shadow counter has than the live counter.
	shift int
}

// addSeed adds to the job a step that copies live usage into the shadow counter that charge names.
// It adds none if this node has already made that copy, or if the trial is so old that usage from
// before it no longer counts.
func (t *Trial) addSeed(j *job, c *Call, charge *store.Charge, own *shadowTable) {
	rule := own.liveRule
	var live *store.Charge
	for i := range c.Charges {
		met := &c.Charges[i]
		if met.Table.ID == own.live.ID && met.Key == charge.Key && !met.Outcome.Skipped {
			live = met
			rule = t.runner.stores.RegionalRule(met)
		}
	}
	memory := memoryOf(rule)
	if memory == 0 || c.Decision.ID.Time > t.since+memory+spreadTime {
		return
	}
	hash := t.tally.hashOf(charge)
	if t.tally.isSeeded(hash) {
		return
	}
	s := &seed{hash: hash, shift: own.shift}
	rules := t.seedRulesFor(rule)
	s.charges = [2]store.Charge{
		{Table: own.seeded, Key: charge.Key, Rule: &rules.once, Cost: 1},
		{Table: own.table, Key: charge.Key, Rule: &rules.widened, Mode: store.Shadow},
	}
	if own.isCarried {
		s.charges[1].Rule = &t.seedRulesFor(charge.Rule).widened
	}
	// A live counter with nothing left may hold more usage than its rule allows, for example after
	// its limit was lowered. Only a peek under a rule with the largest allowance can tell how much.
	isFull := live != nil && own.liveRule != nil && live.Outcome.Remaining == 0 && !live.Outcome.Charged
	s.Charges = s.charges[:]
	j.seeds = append(j.seeds, s)
	if live == nil || isFull {
		s.peek = &store.Step{
			Charges: []store.Charge{{Table: own.live, Key: charge.Key, Rule: &rules.widened, Mode: store.Peek}},
		}
		return
	}
	used := rule.Limit - live.Outcome.Remaining
	if live.Outcome.Charged {
		used -= live.Cost
	}
	s.charges[1].Cost = carry.Convert(max(used, 0), s.shift)
}

// seedRules holds the rules for copying live usage into a shadow counter. once admits a single
// charge, so that the copy is made only once. widened has the largest allowance, so that the copy
// always fits.
type seedRules struct{ once, widened algorithm.Rule }

// seedRulesFor returns the seed rules for a live rule. Seeds share one copy of them, because a
// batch for Redis sends each distinct rule in full.
func (t *Trial) seedRulesFor(live *algorithm.Rule) *seedRules {
	if known, ok := t.seedRules.Load(*live); ok {
		return known.(*seedRules)
	}
	// The copy is charged under the live rule, so a shadow bucket refills at the old rate until its
	// next charge. The real bucket would do the same if the candidate were enforced.
	r := &seedRules{
		once:    algorithm.NewBucket(algorithm.TokenBucket, 1, memoryOf(live)+spreadTime+clockSlack),
		widened: *live.Widened(),
	}
	r.once.Limit = 1
	t.seedRules.Store(*live, r)
	return r
}

// firstSeeds returns, for each shadow counter, the seed of the first job that has one, and makes
// the later jobs share that seed. A later job's own seed includes the usage of the jobs before it,
// which would then count twice.
func firstSeeds(jobs []*job) (seeds []*seed) {
	byHash := map[uint64]*seed{}
	for _, j := range jobs {
		for i, s := range j.seeds {
			if byHash[s.hash] == nil {
				byHash[s.hash] = s
				seeds = append(seeds, s)
			}
			j.seeds[i] = byHash[s.hash]
		}
	}
	return seeds
}

// applySeeds reads from the store the live usage that the seeds still lack, and then charges the
// usage to the shadow counters. It blocks on the store, and leaves each failure in the seed's Err.
func applySeeds(ctx context.Context, counters store.Store, seeds []*seed) {
	var peeks, copies []*store.Step
	for _, s := range seeds {
		if s.peek != nil {
			peeks = append(peeks, s.peek)
		}
	}
	if peeks != nil {
		counters.ApplyEach(ctx, peeks)
	}
	for _, s := range seeds {
		if s.takePeek() {
			copies = append(copies, &s.Step)
		}
	}
	if copies != nil {
		counters.ApplyEach(ctx, copies)
	}
}

// takePeek sets the amount to copy from the result of the seed's peek, if it has a peek. It reports
// false if the peek failed.
func (s *seed) takePeek() bool {
	if s.peek == nil {
		return true
	}
	s.Err = s.peek.Err
	s.charges[1].Cost = carry.Convert(algorithm.MaxAmount-s.peek.Charges[0].Outcome.Remaining, s.shift)
	return s.Err == nil
}

// memoryOf returns how long usage keeps counting under the rule, in microseconds. It returns 0 for
// a rule whose usage is not copied to a shadow counter. That includes permits and leaky buckets,
// whose state soon passes and cannot be copied as an amount.
func memoryOf(r *algorithm.Rule) int64 {
	if r == nil || r.Closed {
		return 0
	}
	switch r.Kind {
	case algorithm.Permits, algorithm.LeakyBucket:
		return 0
	case algorithm.TokenBucket:
		return int64(min(float64(r.Limit+1)*float64(r.Den)/float64(r.Num), longestMemory)) + 1
	case algorithm.SlidingWindow:
		return 2 * r.Period
	case algorithm.FixedWindow, algorithm.SlidingLog:
		return r.Period + r.Period/16 // A calendar day or month may be longer than Period.
	default:
		panic(r.Kind.Unhandled())
	}
}
