package policy

import (
	"slices"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
)

// SoleLimit is a policy's only limit, if that is a plain token bucket that applies to every
// request. Such a policy needs no matching, so a caller can skip Evaluate and use AppendKey.
type SoleLimit struct {
	*Limit
	per []string
}

// findSole returns the policy's SoleLimit, or nil if the policy is not that simple.
func (p *Policy) findSole() *SoleLimit {
	if len(p.Limits) != 1 || p.timed || p.Lookup != nil || len(p.Exemptions) > 0 {
		return nil
	}
	l := p.Limits[0]
	isRespelled := func(a attribute) bool {
		name := p.attributes.names[a]
		return name != attributeIP && isBuiltIn(name) || name == attributeRegion ||
			p.attributes.spellings[a] != spelling{}
	}
	isPlainBucket := l.Quota.Rule.Kind == algorithm.TokenBucket && l.Unit == amount.Requests && l.Decimals == 0
	hasConditions := len(l.match)+len(l.except)+len(l.overrides)+len(l.CountIf) > 0
	if !isPlainBucket || hasConditions || l.Shadow || l.Sharing != nil || slices.ContainsFunc(l.per, isRespelled) {
		return nil
	}
	return &SoleLimit{l, p.Per(l)}
}

// AppendKey appends the counter's key that Evaluate would give the request. It returns false for a
// request that needs Evaluate, such as one with a missing attribute or an IPv6 address.
func (s *SoleLimit) AppendKey(key []byte, attributes []string) ([]byte, bool) {
	if CheckAttributes(attributes) != nil {
		return nil, false
	}
	for _, name := range s.per {
		i := len(attributes) - 2
		for i >= 0 && attributes[i] != name {
			i -= 2
		}
		if i < 0 || attributes[i+1] == "" || FaultOf(attributes[i+1]) != 0 {
			return nil, false
		}
		if name != attributeIP {
			key = appendPart(key, formText, attributes[i+1])
		} else if address := ParseAddress(attributes[i+1]); address.Is4() {
			key = appendPart(key, formIPv4, new(address.As4())[:])
		} else {
			return nil, false
		}
	}
	return key, true
}
