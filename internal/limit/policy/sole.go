package policy

import (
	"slices"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
)

// Sole is a policy's only limit, where that is a plain token bucket for every request. Such a policy needs no matching.
type Sole struct {
	*Limit
	per []string
}

func (p *Policy) findSole() *Sole {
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
	return &Sole{l, p.Per(l)}
}

// AppendKey gives the key that Evaluate would, or false for a request that takes more thought.
func (s *Sole) AppendKey(key []byte, attributes []string) ([]byte, bool) {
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
