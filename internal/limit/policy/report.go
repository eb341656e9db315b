package policy

import (
	"slices"
)

// These are the attributes by which reports are grouped.
const (
	AttributeTenant = "tenant"
	AttributeRoute  = "route"
)

// ReportValue returns an attribute's value for a report. That is its Value if the policy reads it,
// and otherwise the value as the request gave it in attributes. e must hold the request's
// evaluation.
func (p *Policy) ReportValue(e *Evaluation, attributes []string, name string) (text string) {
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

// AppendLoggable appends to pairs the names and values that a log may contain: the attributes that
// the policy reads, with secrets as digests, and those whose meaning Weir defines. Any other
// attribute could be a secret that no one has declared. e must hold the request's evaluation.
func (p *Policy) AppendLoggable(pairs []string, e *Evaluation, attributes []string) []string {
	for i, a := range e.request.present {
		if v := e.request.values[a]; v.present && !slices.Contains(e.request.present[:i], a) {
			pairs = append(pairs, p.attributes.names[a], v.text)
		}
	}
	wellKnown := [...]string{
		attributeIP,
		attributeMethod,
		attributeHost,
		attributePath,
		AttributeTenant,
		AttributeRoute,
	}
	for _, name := range wellKnown {
		if p.Reads(name) {
			continue
		}
		text := p.ReportValue(e, attributes, name)
		if text != "" && name == attributePath {
			pairs = append(pairs, name, NormalPath(text))
		} else if text != "" {
			pairs = append(pairs, name, text)
		}
	}
	return pairs
}
