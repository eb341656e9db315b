package policy

import "slices"

// Trust says how far an attribute of an end user's request can be believed.
type Trust uint8

// These are the levels of trust, from lowest to highest.
const (
	// Unsourced means that the policy declares no source for the attribute.
	Unsourced Trust = iota
	// ClientSupplied means that the client can set the attribute to any value.
	ClientSupplied
	// Unchecked means that the attribute is a secret that nothing looks up, so any value is
	// accepted.
	Unchecked
	// Verified means that the attribute comes from a JWT, a trusted proxy or the lookup, or is the
	// lookup's key.
	Verified
)

// Trust returns the highest level of trust among the attribute's sources, which include the
// lookup's current columns.
func (p *Policy) Trust(name string) Trust {
	a, known := p.attributes.find(name)
	if known && p.Lookup.gives(a) {
		return Verified
	}
	return p.trustOfSource(name)
}

// trustOfSource returns the level of trust of the attribute's declared source, ignoring the
// lookup's columns.
func (p *Policy) trustOfSource(name string) Trust {
	i := slices.IndexFunc(p.Sources.Attributes, func(s Source) bool { return s.Name == name })
	if i < 0 {
		return Unsourced
	}
	source := p.Sources.Attributes[i]
	switch {
	case source.Place == Claim || source.FromProxy || p.Lookup != nil && p.Lookup.By() == name:
		return Verified
	case p.IsSecret(name):
		return Unchecked
	}
	return ClientSupplied
}

// Identify loads a request's attributes and the caller's row into e without evaluating any limit,
// for use with TrustedValue, IsProven and Value.
func (p *Policy) Identify(e *Evaluation, attributes []string) { p.identify(e, attributes) }

// TrustedValue returns an attribute's value in e, or "" if it is absent or its trust is below
// Unchecked. A secret that is the lookup's key counts only if it has a row.
func (p *Policy) TrustedValue(e *Evaluation, name string) string {
	a, known := p.attributes.find(name)
	if !known || !slices.Contains(e.rowColumns, a) && p.trustOfSource(name) < Unchecked {
		return ""
	}
	if p.Lookup != nil && p.Lookup.by == a && p.IsSecret(name) && !e.hasRow {
		return ""
	}
	return e.request.values[a].text
}

// IsProven reports whether the request in e has a value for the attribute that no client can make
// up.
func (p *Policy) IsProven(e *Evaluation, name string) bool {
	a, _ := p.attributes.find(name)
	return p.TrustedValue(e, name) != "" && (slices.Contains(e.rowColumns, a) || p.trustOfSource(name) == Verified)
}

// Value returns an attribute's value in e as limits see it, whatever its source, so a secret is
// returned as its digest. It returns "" if the policy does not read the attribute. The string is
// valid only until e is used again.
func (p *Policy) Value(e *Evaluation, name string) string {
	if a, known := p.attributes.find(name); known {
		return e.request.values[a].text
	}
	return ""
}
