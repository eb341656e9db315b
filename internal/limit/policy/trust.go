package policy

import "slices"

// Trust says how far an attribute of an end user's request can be believed.
type Trust uint8

// The degrees. An Unchecked one is a secret that nothing looks up, so any value passes for one.
const (
	Unsourced Trust = iota
	ClientsWord
	Unchecked
	Verified
)

// Trust is that of the attribute's best source.
func (p *Policy) Trust(name string) Trust {
	a, known := p.attributes.find(name)
	if known && p.Lookup.gives(a) {
		return Verified
	}
	return p.trustOfSource(name)
}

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
	return ClientsWord
}

// Identify prepares an evaluation for Vouched.
func (p *Policy) Identify(e *Evaluation, attributes []string) { p.identify(e, attributes) }

// Vouched is an attribute's value, or empty if it is absent or only the client's word.
// A secret that the lookup goes by counts only if it has a row.
func (p *Policy) Vouched(e *Evaluation, name string) string {
	a, known := p.attributes.find(name)
	if !known || !slices.Contains(e.rowColumns, a) && p.trustOfSource(name) < Unchecked {
		return ""
	}
	if p.Lookup != nil && p.Lookup.by == a && p.IsSecret(name) && !e.hasRow {
		return ""
	}
	return e.request.values[a].text
}

// IsProven reports whether the request has a value for the attribute that no client can make up.
func (p *Policy) IsProven(e *Evaluation, name string) bool {
	a, _ := p.attributes.find(name)
	return p.Vouched(e, name) != "" && (slices.Contains(e.rowColumns, a) || p.trustOfSource(name) == Verified)
}

// Value is an attribute as the limits see it, whatever its source, so a secret's is its digest. It lasts as long as the evaluation.
func (p *Policy) Value(e *Evaluation, name string) string {
	if a, known := p.attributes.find(name); known {
		return e.request.values[a].text
	}
	return ""
}
