package policy

import (
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

var (
	starPattern      = regexp.MustCompile(`\*+`)
	pathPiecePattern = regexp.MustCompile(`\*+|\{[^{}/]*\}`)
)

// parseConditions reads a match. what names it in errors.
func (p *parser) parseConditions(n *node, what string) (cs conditions) {
	const longList = 8
	for _, pair := range p.Pairs(n, what) {
		name := pair.Key.Value
		if !p.checkAttributeName(pair.Key, name) {
			continue
		}
		c := condition{attribute: p.policy.attributes.add(name), name: name}
		items := p.Items(pair.Value)
		if len(items) == 0 {
			p.Fail(pair.Value, "list a value, or remove the entry", "%s lists no value, so it could never match", name)
		} else if len(items) > longList {
			c.plain = make(map[string]struct{}, len(items))
		}
		for _, item := range items {
			text, ok := p.Text(item, "a value of "+name)
			if !ok {
				continue
			}
			pat := p.parsePattern(item, name, text)
			c.patterns = append(c.patterns, pat)
			if c.plain != nil && pat.isPlain() {
				c.plain[pat.text] = struct{}{}
			} else {
				c.others = append(c.others, pat)
			}
		}
		if len(c.others) == 1 && c.plain == nil && c.others[0].isPlain() && c.others[0].text != "" {
			c.only = c.others[0].text
			c.others = nil
		}
		cs = append(cs, c)
		if name == attributePath {
			cs = slices.Insert(cs[:len(cs)-1], 0, c)
		}
	}
	return cs
}

// parsePattern compiles one value of a match, normalised as the attribute's values are.
func (p *parser) parsePattern(n *node, attribute, text string) pattern {
	wildcards := starPattern
	form := p.policy.attributes.spellings[p.policy.attributes.add(attribute)]
	if form.secret && text != "*" && strings.Contains(text, "*") {
		p.Fail(n, "list whole values", "%s is secret, so it is hashed, and a part of it cannot be matched", attribute)
	} else if text != "*" {
		text = p.normalizeValue(form, n, text)
	}
	switch attribute {
	case attributeMethod:
		text = strings.ToUpper(text)
	case attributeHost:
		text = strings.ToLower(text)
	case attributePath:
		text = p.normalPathPattern(n, text)
		wildcards = pathPiecePattern
	case attributeIP:
		text = strings.ToLower(text)
		if !strings.Contains(text, "*") {
			return p.parseRange(n, text)
		}
	}
	pat := pattern{text: text}
	from := 0
	for _, span := range wildcards.FindAllStringIndex(text, -1) {
		if span[0] > from {
			pat.pieces = append(pat.pieces, piece{kind: literal, text: text[from:span[0]]})
		}
		from = span[1]
		if text[span[0]] == '*' {
			pat.pieces = append(pat.pieces, piece{kind: star})
			continue
		}
		name := text[span[0]+1 : from-1]
		_, declared := p.clientSupplied[name]
		if !strings.HasSuffix(text[:span[0]], "/") || from < len(text) && text[from] != '/' {
			p.Fail(n, "use * for part of a segment", "{%s} must be a whole segment of the path", name)
		} else if name == "" || isBuiltIn(name) || declared {
			p.Fail(
				n,
				"choose another name",
				"a path segment cannot be named %q, since a client could then choose that attribute",
				name,
			)
		}
		table := &p.policy.attributes
		captured := table.add(name)
		if !slices.Contains(table.captured, captured) {
			table.captured = append(table.captured, captured)
		}
		pat.pieces = append(pat.pieces, piece{kind: segment, capture: captured})
	}
	if pat.pieces != nil && from < len(text) {
		pat.pieces = append(pat.pieces, piece{kind: literal, text: text[from:]})
	}
	return pat
}

// normalPathPattern checks a path pattern, and normalises it as a request's path is.
func (p *parser) normalPathPattern(n *node, text string) string {
	switch {
	case !strings.HasPrefix(text, "/") && !strings.HasPrefix(text, "*"):
		p.Fail(
			n,
			"start it with / or *; patterns are not URLs or regular expressions",
			"path %.64q could never match",
			text,
		)
	case strings.ContainsAny(text, "?#"):
		p.Fail(n, "remove it: a request's path loses its query", "path %.64q has a query", text)
	case strings.ContainsAny(pathPiecePattern.ReplaceAllString(text, ""), "{}"):
		p.Fail(n, "write a named segment like /users/{id}", "path %.64q has an unmatched brace", text)
	case strings.Contains(text, "/:"):
		p.Warn(n, "write a named segment like /users/{id}", "the colon in path %.64q is plain text", text)
	}
	normal := string(appendNormalPath(nil, text))
	if strings.HasPrefix(text, "*") {
		return normal[1:]
	}
	return normal
}

// parseRange reads an IP address or a CIDR range. A single address becomes a plain pattern, so that
// a set can hold it.
func (p *parser) parseRange(n *node, text string) pattern {
	if address, err := netip.ParseAddr(text); err == nil {
		return pattern{text: address.Unmap().WithZone("").String()}
	}
	addresses, err := netip.ParsePrefix(text)
	if err != nil {
		p.Fail(
			n,
			"write it like 192.0.2.7, 10.0.0.0/8 or 2001:db8::/32",
			"%.64q is not an address or a CIDR range",
			text,
		)
	}
	if addresses.Addr().Is4In6() && addresses.Bits() >= 96 {
		addresses = netip.PrefixFrom(addresses.Addr().Unmap(), addresses.Bits()-96)
	}
	return pattern{text: text, addresses: addresses.Masked()}
}
