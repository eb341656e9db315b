package policy

import (
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// Sample makes up the attributes of a request that is meant for the limit, and
// evaluating it tells whether it is. Attributes that tell callers apart get a value
// from their number. A favoured caller has the first guarantee, or else the first reserve.
func (p *Policy) Sample(l *Limit, favoured bool, number func(attribute string) int) (attributes []string) {
	names := p.attributes.names
	values := map[string]string{}
	fresh := func(a attribute) string { return "drill-" + strconv.Itoa(number(names[a])) }
	for _, other := range p.AllLimits() {
		for _, a := range other.per {
			values[names[a]] = fresh(a)
		}
	}
	// This range is set aside for benchmarks.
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

// addressIn wraps around in a range that is too small. It counts IPv6 by /64.
func addressIn(addresses netip.Prefix, n int) string {
	bytes := addresses.Addr().AsSlice()
	for bit := min(8*len(bytes), 64) - 1; bit >= addresses.Bits(); bit-- {
		bytes[bit/8] |= byte(n&1) << (7 - bit%8)
		n >>= 1
	}
	address, _ := netip.AddrFromSlice(bytes)
	return address.String()
}
