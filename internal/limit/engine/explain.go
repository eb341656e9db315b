package engine

import (
	"context"

	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Explain returns what the question's request would be told now, and charges nothing. node is the
// name to give this node in the result. Explain blocks and fails as Decide does.
func (e *Engine) Explain(ctx context.Context, node string, q decision.Question) (decision.Explanation, error) {
	c := e.callFor(q)
	if err := e.Decide(ctx, c); err != nil {
		return decision.Explanation{}, err
	}
	x := c.Snapshot().Explain(node, e.stores.RegionName)
	x.ID = decision.ID{}
	return x, nil
}

// callFor returns a call that decides an operator's question without charging anything. For each of
// the policy's units in which the question has no cost, it adds the smallest cost, so that the
// limits in that unit apply.
func (e *Engine) callFor(q decision.Question) *Call {
	c := &Call{Request: decision.Request{Peek: true, TakesDigests: true, LoosePath: q.LoosePath}}
	for name, value := range q.Attributes {
		c.Attributes = append(c.Attributes, name, value)
	}
	for unit, cost := range q.Cost {
		c.Costs = append(c.Costs, amount.Cost{Unit: unit, Amount: cost})
	}
	c.SetUpEvaluation(&c.evaluation, e.stores.RegionName)
	v := e.Plan().versionFor(c)
	for _, unit := range v.Units() {
		if _, given := q.Cost[unit]; !given && len(c.Costs) < policy.MaxCosts {
			smallest := amount.Decimal{Digits: 1, Decimals: v.Decimals(unit)}
			c.Costs = append(c.Costs, amount.Cost{Unit: unit, Amount: smallest})
		}
	}
	return c
}
