package engine

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

// maxVerdicts is how many limits an explanation lists.
const maxVerdicts = 32

// Explanation is a decision with all that led to it. It is stored data, and a line of the decision log.
type Explanation struct {
	Time          time.Time `json:"time"`
	ID            ID        `json:"id,omitzero"`
	Node          string    `json:"node"`
	Region        string    `json:"region,omitempty"`
	PolicyVersion int64     `json:"policy_version"`
	// Canary is as in Labels.
	Canary   int64  `json:"canary,omitempty"`
	Allowed  bool   `json:"allowed"`
	Reason   Reason `json:"reason"`
	Degraded bool   `json:"degraded,omitempty"`
	// Limit and Key are those that decided.
	Limit      string    `json:"limit,omitempty"`
	Key        string    `json:"key,omitempty"`
	RetryAfter int64     `json:"retry_after_ms,omitempty"`
	Exemption  string    `json:"exemption,omitempty"`
	Limits     []Verdict `json:"limits"`
	// Attributes has secrets as digests.
	Attributes map[string]string         `json:"attributes"`
	Cost       map[string]amount.Decimal `json:"cost,omitempty"`
	LoosePath  bool                      `json:"from_end_user,omitempty"`
}

// Verdict is one limit's. Amounts are in its unit.
type Verdict struct {
	Name      string `json:"name"`
	Owner     string `json:"owner,omitempty"`
	Key       string `json:"key"`
	Allowed   bool   `json:"allowed"`
	Shadow    bool   `json:"shadow,omitempty"`
	Algorithm string `json:"algorithm"`
	// Quota is the caller's, and Override says that it is not the limit's own.
	Quota      string         `json:"quota"`
	Override   bool           `json:"override,omitempty"`
	Unit       string         `json:"unit"`
	Cost       amount.Decimal `json:"cost"`
	Remaining  amount.Decimal `json:"remaining"`
	RetryAfter int64          `json:"retry_after_ms,omitempty"`
	ResetAfter int64          `json:"reset_after_ms"`
	// OnFailure is the failure mode that gave the verdict, if the store did not.
	OnFailure string `json:"on_store_failure,omitempty"`
}

// Labels are those of its call.
func (x *Explanation) Labels() Labels {
	return Labels{
		x.PolicyVersion,
		x.Canary,
		AsLabel(x.Attributes[policy.AttributeTenant]),
		AsLabel(x.Attributes[policy.AttributeRoute]),
	}
}

// Snapshot is a copy of a decided call, quick to take, for explaining later.
type Snapshot struct {
	// Size is about how many bytes it holds.
	Size       int
	decision   Decision
	policy     *policy.Policy
	exemption  *policy.Exemption
	canary     int64
	attributes []string
	costs      []amount.Cost
	loosePath  bool
}

// Snapshot outlasts the call.
func (c *Call) Snapshot() *Snapshot {
	s := &Snapshot{
		decision:  c.Decision,
		policy:    c.policy,
		exemption: c.evaluation.Exemption,
		canary:    c.canary,
		costs:     slices.Clone(c.Costs),
		loosePath: c.LoosePath,
	}
	s.attributes = c.policy.AppendShown(make([]string, 0, len(c.Attributes)), &c.evaluation, c.Attributes)
	for i := 1; i < len(s.attributes); i += 2 {
		s.attributes[i], s.Size = strings.Clone(s.attributes[i]), s.Size+len(s.attributes[i])+32
	}
	for i := range s.costs {
		s.costs[i].Unit, s.Size = strings.Clone(s.costs[i].Unit), s.Size+len(s.costs[i].Unit)+48
	}
	d := &s.decision
	d.Ticket = ""
	d.Limits = make([]LimitResult, 0, min(len(d.Limits), maxVerdicts))
	d.Deciding = nil
	for i := range c.Decision.Limits {
		l := &c.Decision.Limits[i]
		if l != c.Decision.Deciding && len(d.Limits) >= maxVerdicts-1 {
			continue
		}
		copied := *l
		copied.Applied = new(*l.Applied)
		copied.Key, s.Size = bytes.Clone(l.Key), s.Size+len(l.Key)+160
		d.Limits = append(d.Limits, copied)
		if l == c.Decision.Deciding {
			d.Deciding = &d.Limits[len(d.Limits)-1]
		}
	}
	s.Size += 256
	return s
}

func milliseconds(d time.Duration) int64 { return (d + time.Millisecond - 1).Milliseconds() }

// Explain takes the names of the node and its region.
func (s *Snapshot) Explain(node, region string) Explanation {
	d := &s.decision
	x := Explanation{
		Time:          d.ID.Instant(),
		ID:            d.ID,
		Node:          node,
		Region:        region,
		PolicyVersion: d.PolicyVersion,
		Canary:        s.canary,
		Allowed:       d.Allowed,
		Reason:        d.Reason,
		Degraded:      d.Degraded,
		RetryAfter:    milliseconds(d.RetryAfter),
		Limits:        []Verdict{},
		Attributes:    map[string]string{},
		Cost:          map[string]amount.Decimal{},
		LoosePath:     s.loosePath,
	}
	if s.exemption != nil {
		x.Exemption = s.exemption.Name
	}
	for pair := range slices.Chunk(s.attributes, 2) {
		x.Attributes[pair[0]] = pair[1]
	}
	for _, cost := range s.costs {
		parts, err := cost.In(s.policy.Decimals(cost.Unit))
		if err != nil {
			// The decision has checked it, so this is a fraction of a unit that nothing counts.
			x.Cost[cost.Unit] = cost.Amount
			continue
		}
		x.Cost[cost.Unit] = amount.Decimal{Digits: parts, Decimals: s.policy.Decimals(cost.Unit)}
	}
	for i := range d.Limits {
		v := s.verdict(&d.Limits[i])
		x.Limits = append(x.Limits, v)
		if d.Deciding == &d.Limits[i] {
			x.Limit = v.Name
			x.Key = v.Key
		}
	}
	return x
}

func (s *Snapshot) verdict(r *LimitResult) Verdict {
	l := r.Limit
	v := Verdict{
		Name:      l.Name,
		Owner:     l.Owner,
		Key:       s.policy.DescribeKey(l, r.Key),
		Allowed:   r.Allowed,
		Shadow:    l.Shadow,
		Algorithm: r.Quota.Rule.Kind.String(),
		Quota: l.QuotaText(
			r.Quota,
		),
		Override:   r.Quota != l.Quota,
		Unit:       l.Unit,
		Cost:       amount.Decimal{Digits: r.Cost, Decimals: l.Decimals},
		Remaining:  r.Remaining,
		RetryAfter: milliseconds(r.RetryAfter),
		ResetAfter: milliseconds(r.ResetAfter),
	}
	if s.decision.Degraded {
		v.OnFailure = l.OnFailure.String()
	}
	return v
}

// Question is an operator's, about a request that is not being made.
type Question struct {
	Attributes map[string]string         `json:"attributes"`
	Cost       map[string]amount.Decimal `json:"cost,omitempty"`
	LoosePath  bool                      `json:"from_end_user,omitempty"`
}

// pose gives the least cost in each unit that has none, so that every limit shows.
func (e *Engine) pose(q Question) *Call {
	c := &Call{Request: Request{Peek: true, TakesDigests: true, LoosePath: q.LoosePath}}
	for name, value := range q.Attributes {
		c.Attributes = append(c.Attributes, name, value)
	}
	for unit, cost := range q.Cost {
		c.Costs = append(c.Costs, amount.Cost{Unit: unit, Amount: cost})
	}
	e.setUp(&c.evaluation, c)
	p := e.Plan().versionFor(c)
	for _, unit := range p.Units() {
		if _, given := q.Cost[unit]; !given && len(c.Costs) < policy.MaxCosts {
			c.Costs = append(
				c.Costs,
				amount.Cost{Unit: unit, Amount: amount.Decimal{Digits: 1, Decimals: p.Decimals(unit)}},
			)
		}
	}
	return c
}

// Explain says what a request would be told now, and charges nothing.
func (e *Engine) Explain(ctx context.Context, node string, q Question) (Explanation, error) {
	c := e.pose(q)
	if err := e.Decide(ctx, c); err != nil {
		return Explanation{}, err
	}
	x := c.Snapshot().Explain(node, e.regionName)
	x.ID = ID{}
	return x, nil
}

// CounterNamed is CounterOf for attributes that give the limit's key, and need not meet its match.
func (e *Engine) CounterNamed(limit string, attributes map[string]string) (Counter, error) {
	v := e.Plan().versionFor(e.pose(Question{Attributes: attributes}))
	l := v.Named(limit)
	if l == nil {
		return Counter{}, InvalidError{fmt.Errorf("version %d has no limit named %.64q", v.Number, limit)}
	}
	a, err := v.Suppose(l, attributes)
	if err != nil {
		return Counter{}, InvalidError{err}
	}
	counter := Counter{Limit: limit, Key: v.DescribeKey(l, a.Key)}
	charge := store.Charge{Table: l.Table, Rule: a.Rule()}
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
