package policy

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cespare/xxhash/v2"
)

// Canary picks the requests that are decided by a candidate policy during a rollout. It picks by
// one attribute's value as a counter's key has it, so each counter that is keyed by that attribute
// is wholly in or out of the canary. It is safe for concurrent use.
type Canary struct {
	policy *Policy
	// by is a stand-in limit whose key is the attribute that the canary picks by.
	by       Limit
	share    uint64
	seed     uint64
	included map[string]bool
}

// NewCanary returns a Canary that picks share millionths of the values of the attribute by, and
// also the values in include. Each seed picks different values. The policy must read the attribute,
// and include must have values as Normalize returns them.
func (p *Policy) NewCanary(by string, share int64, include []string, seed int64) *Canary {
	a, _ := p.attributes.find(by)
	c := &Canary{
		policy:   p,
		by:       Limit{per: []attribute{a}},
		share:    uint64(share),
		seed:     uint64(seed),
		included: map[string]bool{},
	}
	for _, text := range include {
		key := appendPart(nil, formText, text)
		if by == attributeIP {
			var e Evaluation
			e.request.load(&p.attributes, []string{by, text})
			e.appendKey(&c.by, p.ipv6Prefix)
			key = e.keys
		}
		c.included[string(key)] = true
	}
	return c
}

// Picks reports whether the request is in the canary. caller is a hash of the value of the
// attribute that the canary picks by. A request without that attribute is never picked. Picks
// overwrites e, which it uses as scratch space.
func (c *Canary) Picks(e *Evaluation, attributes []string) (caller uint64, picked bool) {
	if CheckAttributes(attributes) != nil {
		return 0, false
	}
	c.policy.identify(e, attributes)
	e.keys = e.keys[:0]
	e.captures = e.captures[:0]
	if e.appendKey(&c.by, c.policy.ipv6Prefix) > 0 {
		return 0, false
	}
	var hash xxhash.Digest
	hash.ResetWithSeed(c.seed)
	_, _ = hash.Write(e.keys) // Write never fails.
	caller = hash.Sum64()
	return caller, caller%Whole < c.share || c.included[string(e.keys)]
}

// Owns reports whether the limit l of policy p is keyed by the canary's attribute, so that each of
// its counters belongs to a single caller, who is either in or out of the canary.
func (c *Canary) Owns(p *Policy, l *Limit) bool {
	return slices.Contains(p.Per(l), c.policy.attributes.names[c.by.per[0]])
}

// CheckCanary returns an error if a canary by that attribute would not treat its callers as the
// candidate will treat everyone once it is enforced.
func CheckCanary(enforced, candidate *Policy, by string) error {
	if !ReadsAlike(enforced, candidate) {
		return errors.New("the versions differ in attributes, jwt, trusted_proxies or ipv6_prefix, " +
			"which apply before a caller is known; enforce that change in a version of its own first")
	}
	if enforced.captures(by) || candidate.captures(by) {
		return fmt.Errorf(
			"%s is a segment of the path, which is known only once a limit has matched; choose another attribute",
			Printable(by),
		)
	}
	var unsafe []string
	for _, c := range limitChanges(enforced, candidate) {
		if c.hasEffect(affectsRegions) {
			return fmt.Errorf(
				"limit %s changes its regions, which cannot differ between callers; "+
					"enforce that change in a version of its own first",
				Printable(c.next.Name),
			)
		}
		if c.hasEffect(affectsRate) &&
			(!slices.Contains(enforced.Per(c.old), by) || !slices.Contains(candidate.Per(c.next), by)) {
			unsafe = append(unsafe, Printable(c.next.Name))
		}
	}
	if unsafe != nil {
		return fmt.Errorf(
			"the rate of %.500s changes, and its per lacks %s, "+
				"so callers in and out of the canary would spend one counter at two rates; "+
				"choose an attribute from its per, or go from shadow to enforce",
			strings.Join(unsafe, " and "),
			Printable(by),
		)
	}
	return nil
}

// captures reports whether some path pattern captures an attribute of that name.
func (p *Policy) captures(name string) bool {
	a, known := p.attributes.find(name)
	return known && slices.Contains(p.attributes.captured, a)
}
