package gateway

import (
	"hash/maphash"
	"sync"
	"sync/atomic"

	"github.com/maypok86/otter/v2"

	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/llm"
)

// maxRemembered is the most responses, models or counters of budgets that a node knows of.
const maxRemembered = 100_000

// modelMemory is what a node has learned from calls to models. It only sharpens estimates, so any
// of it may be forgotten. The zero value is ready, and is safe for concurrent use.
type modelMemory struct {
	once sync.Once
	seed maphash.Seed
	// histories has the tokens of each response with all that led to it, and longest those of each
	// model's longest answer. Their keys are digests, so that no name is kept.
	histories, longest *otter.Cache[uint64, int64]
	budgets            *otter.Cache[store.Counter, *budgetState]
}

func (mm *modelMemory) open() {
	mm.once.Do(func() {
		mm.seed = maphash.MakeSeed()
		mm.histories = otter.Must(&otter.Options[uint64, int64]{MaximumSize: maxRemembered})
		mm.longest = otter.Must(&otter.Options[uint64, int64]{MaximumSize: maxRemembered})
		mm.budgets = otter.Must(&otter.Options[store.Counter, *budgetState]{MaximumSize: maxRemembered})
	})
}

func (mm *modelMemory) keyOf(at *upstream, name string) uint64 {
	return maphash.Comparable(mm.seed, [2]string{at.Name, name})
}

// historyOf returns the tokens that a call reads by continuing a response, or 0 if they are not known.
func (mm *modelMemory) historyOf(at *upstream, id string) int64 {
	if id == "" {
		return 0
	}
	mm.open()
	tokens, _ := mm.histories.GetIfPresent(mm.keyOf(at, id))
	return tokens
}

func (mm *modelMemory) longestSeen(t try) int64 {
	mm.open()
	tokens, _ := mm.longest.GetIfPresent(mm.keyOf(t.upstream, t.model))
	return tokens
}

// learn takes the usage that a provider has reported for the try in hand.
func (m *modelCall) learn(meter *llm.Meter, bill llm.Bill) {
	mm := &m.models
	t := m.held.try
	mm.open()
	if id := meter.ID(); id != "" && m.request.API == llm.Responses {
		mm.histories.Set(mm.keyOf(t.upstream, id), bill.Input+bill.Output)
	}
	// With tools, the output is that of several turns.
	if length := bill.Output / m.request.Answers; !m.request.RunsTools && length > m.longestAnswer(t) {
		mm.longest.Set(mm.keyOf(t.upstream, t.model), length)
	}
}

// budgetState is what a node knows of one counter of a budget.
type budgetState struct {
	unseen unseenCalls

	// limit gives the unit, which is the same in all versions that share the counter.
	limit *policy.Limit
	// left is what the last decision left of it, less the claims since.
	left atomic.Int64
	// calls counts the node's calls in progress that have no cap of their own.
	calls atomic.Int64
	// held is what all of the node's calls in progress have reserved for their answers.
	held atomic.Int64
	// turn is locked by the call that is being sized.
	turn sync.Mutex
}

// claim takes a cost from what is thought to be left, if that is at least so many times the cost.
func (b *budgetState) claim(cost, times int64) bool {
	for {
		left := b.left.Load()
		if left/times < cost {
			return false
		}
		if b.left.CompareAndSwap(left, left-cost) {
			return true
		}
	}
}

// isSpendable reports whether the limit is an enforced budget of tokens or money.
func isSpendable(a *policy.Applied) bool {
	return a.Quota.Rule.IsBudget() && !a.Limit.Shadow && !a.Missing && a.Limit.Unit != amount.Requests
}

func (mm *modelMemory) budget(a *policy.Applied) *budgetState {
	mm.open()
	counter := store.Counter{Table: a.Limit.Table.ID}
	counter.Key.Set(a.Key)
	b, isKnown := mm.budgets.GetIfPresent(counter)
	if !isKnown {
		b, _ = mm.budgets.SetIfAbsent(counter, &budgetState{limit: a.Limit})
	}
	return b
}
