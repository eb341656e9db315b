package storestack

import (
	"context"
	"errors"
	"time"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/store"
)

// A mark is a counter that admits a single charge. A step that includes a mark takes effect only
// once, however often it is sent and by however many nodes.

// onceIn returns a rule that admits a cost of 1, and then nothing for span microseconds.
func onceIn(span int64) *algorithm.Rule {
	once := algorithm.NewBucket(algorithm.TokenBucket, 1, span)
	once.Limit = 1
	return &once
}

// OwnScope returns the scope for a counter that Weir keeps for itself, such that the counter is in
// the same region's store as the given table.
func OwnScope(beside *store.Table) store.Scope {
	if home := beside.Home(); home != "" {
		return store.HomeIn(home)
	}
	return store.Own
}

// ChargeOnce returns a step that makes the charge even if it exceeds its limit. For span
// microseconds after that step, another step on the same counter with the same kind and name is
// denied, and charges nothing.
func ChargeOnce(c store.Charge, kind, name string, span int64) *store.Step {
	c.Rule = c.Rule.Widened()
	c.Mode = store.Shadow
	// The second charge, which fits only once, has the counter's key and home region, so the store
	// applies the two charges atomically.
	marks := store.NewTable(OwnScope(c.Table), kind, name+c.Table.Name)
	return &store.Step{Charges: []store.Charge{c, {Table: marks, Key: c.Key, Rule: onceIn(span), Cost: 1}}}
}

// Reset empties the counter in this node's store. order names the operator's order, which takes
// effect only once however many nodes share the store. Reset blocks until the store responds.
func (s *Stack) Reset(ctx context.Context, order string, counter decision.Counter) error {
	step := &store.Step{}
	for r := binenc.NewReader(counter.Charges); r.More(); {
		charge, ok := s.unpacker.Charge(r)
		if !ok {
			return errors.New("the order is not one that this release can read")
		}
		charge.Mode = store.Reset
		step.Charges = append(step.Charges, charge)
	}
	if len(step.Charges) == 0 {
		return nil
	}
	// The mark lets the reset happen only once. It has the counter's key, so the mark and the
	// counter are on one shard and are applied atomically.
	mark := store.Charge{
		Table: store.NewTable(store.Own, "resets", order),
		Key:   step.Charges[0].Key,
		Rule:  onceIn((2 * decision.ResetLife).Microseconds()),
		Cost:  1,
	}
	step.Charges = append(step.Charges, mark)
	if s.HasLocalCopy(&step.Charges[0]) {
		// A second once-only charge is made under a budget's rule, so that the record of this reset
		// survives a loss of data as the counter does.
		mark.Rule = &algorithm.Rule{Kind: algorithm.SlidingLog, Limit: 1, Period: (24 * time.Hour).Microseconds()}
		step.Charges = append(step.Charges, mark)
	}
	return s.Carry.Apply(ctx, step)
}
