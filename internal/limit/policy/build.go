package policy

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/store"
)

// LimitSpec describes a limit for Build. The limit counts requests, all on one counter.
type LimitSpec struct {
	// Name identifies the limit, and is part of the name of its counters' table.
	Name string
	// Match gives, by attribute, the exact value that a request must have for the limit to apply.
	// Built-in attributes and empty values are not allowed.
	Match map[string]string
	// Quota is how much the limit admits. Make it with NewConcurrencyQuota or NewLeakyBucketQuota.
	Quota *Quota
}

// Build returns a policy with the given limits and no baseline, for limits that a program defines.
// The limits use the same counters as they would if a policy file had them. Build returns an error
// for an invalid or repeated name, or an invalid match.
func Build(specs ...LimitSpec) (*Policy, error) {
	p := newParser()
	p.policy.Sources = Empty().Sources
	p.policy.ipv6Prefix = defaultIPv6Prefix
	for _, spec := range specs {
		if !isValidName(spec.Name) || p.policy.LimitNamed(spec.Name) != nil || spec.Name == BaselineName {
			return nil, fmt.Errorf("%.64q cannot be a name; use 1 to 128 bytes of printable text, once", spec.Name)
		}
		match, err := p.policy.exactMatch(spec.Match)
		if err != nil {
			return nil, err
		}
		l := &Limit{Name: spec.Name, Unit: amount.Requests, Quota: spec.Quota, match: match, validity: always()}
		l.overrideIndex = &index{}
		l.Table = store.NewTable(l.scope(), l.Name, shape(l, nil))
		p.policy.Limits = append(p.policy.Limits, l)
	}
	p.collectUnits(nil)
	p.policy.prepare()
	return p.policy, nil
}

// exactMatch returns conditions that hold when each attribute has exactly the given value.
func (p *Policy) exactMatch(values map[string]string) (conditions, error) {
	var match conditions
	for _, name := range slices.Sorted(maps.Keys(values)) {
		text := values[name]
		if isBuiltIn(name) || text == "" {
			return nil, fmt.Errorf("the match on %.64q needs a value, and an attribute that is not built in", name)
		}
		match = append(match, condition{
			attribute: p.attributes.add(name),
			name:      name,
			only:      text,
			patterns:  []pattern{{text: text}},
		})
	}
	return match, nil
}

// NewConcurrencyQuota returns a quota of that many permits, each of which lapses after hold unless
// it is renewed. It returns an error if either number is out of range.
func NewConcurrencyQuota(permits int64, hold time.Duration) (*Quota, error) {
	if permits < 0 || permits > algorithm.MaxAmount || hold < time.Microsecond || hold.Microseconds() > maxPeriod {
		return nil, errors.New("the concurrency or the hold is out of range")
	}
	return &Quota{Rule: permitsRule(permits, hold.Microseconds())}, nil
}

// NewLeakyBucketQuota returns a quota that spaces requests evenly at the rate. burst is the largest
// cost of one request, and maxWait is the longest that a request is told to wait. It returns an
// error if the bucket cannot count those numbers exactly.
func NewLeakyBucketQuota(rate Rate, burst int64, maxWait time.Duration) (*Quota, error) {
	rule, ok := newBucket(algorithm.LeakyBucket, rate, 0)
	switch {
	case !ok:
		return nil, errors.New(rateNotCountable)
	case burst < 1 || burst > algorithm.MaxAmount || burst >= rule.Ceiling && !rule.Closed:
		return nil, errors.New("the burst is out of range")
	case maxWait < 0 || maxWait.Microseconds() > maxPeriod:
		return nil, errors.New("the longest wait is out of range")
	}
	rule.Limit = burst
	rule.Period = maxWait.Microseconds()
	return &Quota{Rule: rule, Rate: rate}, nil
}
