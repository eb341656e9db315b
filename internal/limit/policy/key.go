package policy

import (
	"encoding/binary"
	"net/netip"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// A key has a part for each `per` attribute: a varint of its length × 4 plus its
// form, then its bytes. So no two combinations of values give the same key, and
// no value can pose as the address that stands in for it. It is stored data.
const (
	formText        = iota
	formIPv4        // 4 bytes
	formIPv6        // the bytes of the prefix
	formAddressText // an ip that is not an address
)

// appendKey returns how many attributes were missing.
func (e *Evaluation) appendKey(l *Limit, ipv6Prefix int) (missing int) {
	r := &e.request
	for _, a := range l.per {
		v := r.values[a]
		for _, c := range e.captures {
			if c.attribute == a {
				v.text = c.text
			}
		}
		if v.text == "" {
			missing++
			v = r.ip
		}
		switch {
		case !v.isIP || v.text == "":
			e.keys = appendPart(e.keys, formText, v.text)
		case r.address.Is4():
			bytes := r.address.As4()
			e.keys = appendPart(e.keys, formIPv4, bytes[:])
		case r.address.IsValid():
			bytes := netip.PrefixFrom(r.address, ipv6Prefix).Masked().Addr().As16()
			e.keys = appendPart(e.keys, formIPv6, bytes[:(ipv6Prefix+7)/8])
		default:
			e.keys = appendPart(e.keys, formAddressText, v.text)
		}
	}
	return missing
}

func appendPart[T string | []byte](key []byte, form int, part T) []byte {
	return append(binary.AppendUvarint(key, uint64(len(part)<<2|form)), part...)
}

// DescribeKey spells out one of a limit's keys, on one line of printable text.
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

// KeyLacks reports whether what DescribeKey gave has no value for the attribute.
func KeyLacks(described, name string) bool {
	return strings.Contains(" "+described, " "+name+"=(missing")
}

// Printable quotes a text that could be misread, or could drive a terminal.
func Printable(text string) string {
	needsQuotes := func(r rune) bool { return !unicode.IsPrint(r) || strings.ContainsRune(` "(`, r) }
	if text == "" || !utf8.ValidString(text) || strings.ContainsFunc(text, needsQuotes) {
		return strconv.Quote(text)
	}
	return text
}
