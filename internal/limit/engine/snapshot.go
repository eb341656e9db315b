package engine

import (
	"bytes"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
)

// maxVerdicts is the most limits that an explanation lists. The deciding limit is always among
// them.
const maxVerdicts = 32

// Snapshot is a copy of a decided call that is quick to take, and can be explained later. It is
// never modified, so it is safe for concurrent use.
type Snapshot struct {
	// Size is roughly how many bytes the snapshot holds.
	Size       int
	decision   decision.Decision
	policy     *policy.Policy
	exemption  *policy.Exemption
	canary     int64
	attributes []string
	costs      []amount.Cost
	loosePath  bool
}

// Snapshot returns a copy of the decided call, which stays valid after the call is recycled.
func (c *Call) Snapshot() *Snapshot {
	s := &Snapshot{
		decision:  c.Decision,
		policy:    c.policy,
		exemption: c.evaluation.Exemption,
		canary:    c.canary,
		costs:     slices.Clone(c.Costs),
		loosePath: c.LoosePath,
	}
	s.attributes = c.policy.AppendLoggable(make([]string, 0, len(c.Attributes)), &c.evaluation, c.Attributes)
	for i := 1; i < len(s.attributes); i += 2 {
		s.attributes[i] = strings.Clone(s.attributes[i])
		s.Size += len(s.attributes[i]) + 32
	}
	for i := range s.costs {
		s.costs[i].Unit = strings.Clone(s.costs[i].Unit)
		s.Size += len(s.costs[i].Unit) + 48
	}
	d := &s.decision
	d.Ticket = ""
	d.Limits = make([]decision.LimitResult, 0, min(len(d.Limits), maxVerdicts))
	d.Deciding = nil
	for i := range c.Decision.Limits {
		l := &c.Decision.Limits[i]
		if l != c.Decision.Deciding && len(d.Limits) >= maxVerdicts-1 {
			continue
		}
		copied := *l
		copied.Applied = new(*l.Applied)
		copied.Key = bytes.Clone(l.Key)
		s.Size += len(l.Key) + 160
		d.Limits = append(d.Limits, copied)
		if l == c.Decision.Deciding {
			d.Deciding = &d.Limits[len(d.Limits)-1]
		}
	}
	s.Size += 256
	return s
}

func ceilMilliseconds(d time.Duration) int64 { return (d + time.Millisecond - 1).Milliseconds() }

// Explain returns the explanation of the snapshot's decision. node and region name where the
// decision was made.
func (s *Snapshot) Explain(node, region string) decision.Explanation {
	d := &s.decision
	x := decision.Explanation{
		Time:          d.ID.Instant(),
		ID:            d.ID,
		Node:          node,
		Region:        region,
		PolicyVersion: d.PolicyVersion,
		Canary:        s.canary,
		Allowed:       d.Allowed,
		Reason:        d.Reason,
		Degraded:      d.Degraded,
		RetryAfter:    ceilMilliseconds(d.RetryAfter),
		Limits:        []decision.Verdict{},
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
			// The costs were checked when the call was decided, so this can only be a fractional
			// amount of a unit that no limit counts.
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

func (s *Snapshot) verdict(r *decision.LimitResult) decision.Verdict {
	l := r.Limit
	v := decision.Verdict{
		Name:       l.Name,
		Owner:      l.Owner,
		Key:        s.policy.DescribeKey(l, r.Key),
		Allowed:    r.Allowed,
		Shadow:     l.Shadow,
		Algorithm:  r.Quota.Rule.Kind.String(),
		Quota:      l.QuotaText(r.Quota),
		Override:   r.Quota != l.Quota,
		Unit:       l.Unit,
		Cost:       amount.Decimal{Digits: r.Cost, Decimals: l.Decimals},
		Remaining:  r.Remaining,
		RetryAfter: ceilMilliseconds(r.RetryAfter),
		ResetAfter: ceilMilliseconds(r.ResetAfter),
	}
	if s.decision.Degraded {
		v.OnFailure = l.OnFailure.String()
	}
	return v
}
