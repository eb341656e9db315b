package policy

import (
	"slices"
)

// The attributes that reports are broken down by.
const (
	AttributeTenant = "tenant"
	AttributeRoute  = "route"
)

// Shown is Value, or the request's own word for an attribute that the policy does not read.
func (p *Policy) Shown(e *Evaluation, attributes []string, name string) (text string) {
	if a, known := p.attributes.find(name); known {
		return e.request.values[a].text
	}
	for i := 0; i+1 < len(attributes); i += 2 {
		if attributes[i] == name {
			text = attributes[i+1]
		}
	}
	return text
}

// AppendShown adds the names and values that a log may have: those that the policy reads,
// and those whose meaning is Weir's own. Any other could be a secret that no one has declared.
func (p *Policy) AppendShown(pairs []string, e *Evaluation, attributes []string) []string {
	for i, a := range e.request.present {
		if v := e.request.values[a]; v.present && !slices.Contains(e.request.present[:i], a) {
			pairs = append(pairs, p.attributes.names[a], v.text)
		}
	}
	wellKnown := [...]string{attributeIP, attributeMethod, attributeHost, attributePath, AttributeTenant, AttributeRoute}
	for _, name := range wellKnown {
		if p.Reads(name) {
			continue
		}
		text := p.Shown(e, attributes, name)
		if text != "" && name == attributePath {
			pairs = append(pairs, name, NormalPath(text))
		} else if text != "" {
			pairs = append(pairs, name, text)
		}
	}
	return pairs
}
