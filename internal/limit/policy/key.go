package policy

import (
	"encoding/binary"
	"net/netip"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// A counter's key has one part for each attribute in per: a varint of the part's length × 4 plus
// one of these forms, and then its bytes. So no two combinations of values give the same key, and
// no value can pose as the address that stands in for a missing value. This is a stored format.
const (
	formText        = iota
	formIPv4        // 4 bytes
	formIPv6        // the bytes of the prefix
	formAddressText // an ip that is not an address
)

// appendKey appends the key of the request's counter under the limit to e.keys. The client's
// address stands in for each missing attribute. It returns how many attributes were missing.
func (e *Evaluation) appendKey(l *Limit, ipv6Prefix int) (missing int) {
	r := &e.request
	for _, a := range l.per {
		text, isIP := r.values[a].text, r.values[a].isIP
		for _, c := range e.captures {
			if c.attribute == a {
				text = c.text
			}
		}
		if text == "" {
			missing++
			text, isIP = r.ip.text, r.ip.isIP
		}
		switch {
		case !isIP || text == "":
			e.keys = appendPart(e.keys, formText, text)
		case r.address.Is4():
			bytes := r.address.As4()
			e.keys = appendPart(e.keys, formIPv4, bytes[:])
		case r.address.IsValid():
			bytes := netip.PrefixFrom(r.address, ipv6Prefix).Masked().Addr().As16()
			e.keys = appendPart(e.keys, formIPv6, bytes[:(ipv6Prefix+7)/8])
		default:
			e.keys = appendPart(e.keys, formAddressText, text)
		}
	}
	return missing
}

func appendPart[T string | []byte](key []byte, form int, part T) []byte {
	return append(binary.AppendUvarint(key, uint64(len(part)<<2|form)), part...)
}

// DescribeKey returns one of the limit's keys as a line of printable text, such as "tenant=acme
// user=7". The key must come from evaluating a request under that limit.
func (p *Policy) DescribeKey(l *Limit, key []byte) string {
	if len(l.per) == 0 {
		return "(all)"
	}
	words := make([]string, len(l.per))
	for i, a := range l.per {
		header, size := binary.Uvarint(key)
		form := header & 3
		part := key[size : size+int(header>>2)]
		key = key[size+len(part):]
		var address [16]byte
		copy(address[:], part)
		text := Printable(string(part))
		switch {
		case form == formIPv4:
			text = netip.AddrFrom4([4]byte(part)).String()
		case form == formIPv6:
			text = netip.PrefixFrom(netip.AddrFrom16(address), p.ipv6Prefix).String()
		case len(part) == 0:
			text = "(missing)"
		}
		name := p.attributes.names[a]
		if form != formText && name != attributeIP {
			text = "(missing, ip " + text + ")"
		}
		words[i] = name + "=" + text
	}
	return strings.Join(words, " ")
}

// KeyLacks reports whether a result of DescribeKey shows the named attribute as missing.
func KeyLacks(described, name string) bool {
	return strings.Contains(" "+described, " "+name+"=(missing")
}

// Printable returns text unchanged, or in quotes if it is empty, could be misread, or has
// characters that could control a terminal.
func Printable(text string) string {
	needsQuotes := func(r rune) bool { return !unicode.IsPrint(r) || strings.ContainsRune(` "(`, r) }
	if text == "" || !utf8.ValidString(text) || strings.ContainsFunc(text, needsQuotes) {
		return strconv.Quote(text)
	}
	return text
}
