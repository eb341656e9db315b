package engine

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

// CounterOf returns the counter that the named limit would charge for the question's request. It
// does no I/O. The error is a decision.InvalidError, also if the limit does not apply.
func (e *Engine) CounterOf(limit string, q decision.Question) (decision.Counter, error) {
	c := e.callFor(q)
	c.region = q.Attributes["region"] // The operator may mean another region's counter.
	applied, err := e.Applying(c)
	if err != nil {
		return decision.Counter{}, err
	}
	var names []string
	for i := range applied {
		a := &applied[i]
		names = append(names, policy.Printable(a.Limit.Name))
		if a.Limit.Name != limit {
			continue
		}
		counter := decision.Counter{Limit: limit, Key: c.policy.DescribeKey(a.Limit, a.Key), Charges: packCharges(a)}
		for _, name := range c.policy.Per(a.Limit) {
			if _, named := q.Attributes[name]; !named && policy.KeyLacks(counter.Key, name) {
				counter.Lacks = append(counter.Lacks, name)
			}
		}
		return counter, nil
	}
	err = fmt.Errorf("in version %d, no limit named %.64q applies to these attributes; those that do: %.500s",
		c.Decision.PolicyVersion, limit, cmp.Or(strings.Join(names, ", "), "none"))
	return decision.Counter{}, decision.InvalidError{Cause: err}
}

// CounterNamed is like CounterOf, but the attributes need only give the limit's key. They need not
// satisfy the limit's match.
func (e *Engine) CounterNamed(limit string, attributes map[string]string) (decision.Counter, error) {
	v := e.Plan().versionFor(e.callFor(decision.Question{Attributes: attributes}))
	l := v.LimitNamed(limit)
	if l == nil {
		err := fmt.Errorf("version %d has no limit named %.64q", v.Number, limit)
		return decision.Counter{}, decision.InvalidError{Cause: err}
	}
	a, err := v.CounterFor(l, attributes)
	if err != nil {
		return decision.Counter{}, decision.InvalidError{Cause: err}
	}
	return decision.Counter{Limit: limit, Key: v.DescribeKey(l, a.Key), Charges: packCharges(a)}, nil
}

// packCharges returns the value of decision.Counter.Charges for an applied limit.
func packCharges(a *policy.Applied) (packed []byte) {
	charge := store.Charge{Table: a.Limit.Table, Rule: a.Rule()}
	charge.Key.Set(a.Key)
	if a.Own != nil {
		own := charge
		own.Table = a.Own.Table
		own.Rule = &a.Own.Rule
		packed = own.Pack(nil)
	}
	return charge.Pack(packed)
}

// Reset empties the counter in this node's store. order is the ID of the operator's request, which
// takes effect only once however many nodes share the store. Reset blocks until the store responds.
func (e *Engine) Reset(ctx context.Context, order string, counter decision.Counter) error {
	return e.stores.Reset(ctx, order, counter)
}
