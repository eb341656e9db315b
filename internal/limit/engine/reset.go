package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

// ResetLife is how long nodes act on an order to reset a counter.
const ResetLife = 5 * time.Minute

// Counter is one of a limit's, in a form that any node can reset. It is stored data.
type Counter struct {
	Limit string `json:"limit"`
	Key   string `json:"key"`
	// Charges has the counter's, packed, and that of its guarantee if it has one.
	Charges []byte `json:"charges,omitempty"`
	// Lacks has the attributes that the limit counts by, and the question did not name.
	Lacks []string `json:"-"`
}

// CounterOf finds the one that the limit would charge for the request. Its error is an InvalidError.
func (e *Engine) CounterOf(limit string, q Question) (Counter, error) {
	c := e.pose(q)
	c.region = q.Attributes["region"] // the counter may be another region's
	applied, err := e.Applying(c)
	if err != nil {
		return Counter{}, err
	}
	var names []string
	for i := range applied {
		a := &applied[i]
		names = append(names, policy.Printable(a.Limit.Name))
		if a.Limit.Name != limit {
			continue
		}
		counter := Counter{Limit: limit, Key: c.policy.DescribeKey(a.Limit, a.Key)}
		for _, name := range c.policy.Per(a.Limit) {
			if _, named := q.Attributes[name]; !named && policy.KeyLacks(counter.Key, name) {
				counter.Lacks = append(counter.Lacks, name)
			}
		}
		charge := store.Charge{Table: a.Limit.Table, Rule: a.Rule()}
		charge.Key.Set(a.Key)
		if a.Own != nil {
			own := charge
			own.Table = a.Own.Table
			own.Rule = &a.Own.Rule
			counter.Charges = own.Pack(nil)
		}
		counter.Charges = charge.Pack(counter.Charges)
		return counter, nil
	}
	return Counter{}, InvalidError{
		fmt.Errorf("in version %d, no limit named %.64q applies to these attributes; those that do: %.500s",
			c.Decision.PolicyVersion, limit, cmp.Or(strings.Join(names, ", "), "none")),
	}
}

// Reset empties the counter in this node's store, once for each order, however many nodes share that store.
func (e *Engine) Reset(ctx context.Context, order string, counter Counter) error {
	step := &store.Step{}
	for r := binenc.NewReader(counter.Charges); r.More(); {
		charge, ok := e.unpacker.Charge(r)
		if !ok {
			return errors.New("the order is not one that this release can read")
		}
		charge.Mode = store.Reset
		step.Charges = append(step.Charges, charge)
	}
	if len(step.Charges) == 0 {
		return nil
	}
	// With the same key, the mark is on the same shard, and so in the same atomic step.
	mark := store.Charge{
		Table: store.NewTable(store.Own, "resets", order),
		Key:   step.Charges[0].Key,
		Rule:  onceIn((2 * ResetLife).Microseconds()),
		Cost:  1,
	}
	step.Charges = append(step.Charges, mark)
	if e.recalls(&step.Charges[0]) {
		// A second mark is itself a budget, and so outlives the store as the counter does.
		mark.Rule = &algorithm.Rule{Kind: algorithm.SlidingLog, Limit: 1, Period: (24 * time.Hour).Microseconds()}
		step.Charges = append(step.Charges, mark)
	}
	return e.carry.Apply(ctx, step)
}
