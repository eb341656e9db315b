package policy

import (
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// Sample makes up the attributes of a request that is meant to match the limit, as alternating
// names and values. It may not succeed, so evaluate the request to find out. Each attribute that
// tells callers apart gets a value made from number(attribute). If favoured is set, the request
// qualifies for the limit's first guarantee, or else for its first reserve.
func (p *Policy) Sample(l *Limit, favoured bool, number func(attribute string) int) (attributes []string) {
	names := p.attributes.names
	values := map[string]string{}
	fresh := func(a attribute) string { return "drill-" + strconv.Itoa(number(names[a])) }
	for _, other := range p.AllLimits() {
		for _, a := range other.per {
			values[names[a]] = fresh(a)
		}
	}
	// 198.18.0.0/15 is reserved for benchmarks, so no real client has such an address.
	values[attributeIP] = addressIn(netip.MustParsePrefix("198.18.0.0/15"), number(attributeIP))
	meet := func(cs conditions) {
		for _, c := range cs {
			first := c.patterns[0]
			if first.addresses.IsValid() {
				values[c.name] = addressIn(first.addresses, number(c.name))
			} else {
				values[c.name] = first.sample(c.attribute, fresh)
			}
		}
	}
	s := l.Sharing
	if s != nil && len(s.ordered) > 0 && (favoured || s.Pool.Closed) {
		g := s.ordered[0]
		if !favoured {
			g = s.ordered[len(s.ordered)-1]
		}
		for i, a := range s.guaranteedBy {
			values[names[a]] = g.values[i]
		}
	} else if s != nil && len(s.reserves) > 0 && favoured {
		meet(s.reserves[0].match)
	}
	meet(l.match)
	for _, name := range slices.Sorted(maps.Keys(values)) {
		attributes = append(attributes, name, values[name])
	}
	return attributes
}

// sample returns a value that matches the pattern, with text from fresh for each star and named
// segment.
func (p *pattern) sample(of attribute, fresh func(attribute) string) string {
	if p.pieces == nil {
		return p.text
	}
	var text strings.Builder
	for _, part := range p.pieces {
		switch part.kind {
		case star:
			text.WriteString(fresh(of))
		case segment:
			text.WriteString(fresh(part.capture))
		default:
			text.WriteString(part.text)
		}
	}
	return text.String()
}

// addressIn returns the nth address in a range, and wraps around if the range is too small. For
// IPv6 it returns the start of the nth /64.
func addressIn(addresses netip.Prefix, n int) string {
	bytes := addresses.Addr().AsSlice()
	for bit := min(8*len(bytes), 64) - 1; bit >= addresses.Bits(); bit-- {
		bytes[bit/8] |= byte(n&1) << (7 - bit%8)
		n >>= 1
	}
	address, _ := netip.AddrFromSlice(bytes)
	return address.String()
}
