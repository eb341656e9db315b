package policy

import (
	"slices"
)

// condition holds if the attribute is present and matches any of its values.
type condition struct {
	attribute attribute
	// only is the value, where there is one and it is plain.
	only string
	// A long list keeps its plain values in a set, and the others apart.
	plain  map[string]struct{}
	others []pattern

	name     string
	patterns []pattern
}

// conditions must all hold. That on the path comes first, so that the others
// can see what it captures.
type conditions []condition

func (c *condition) holds(r *request, captures *[]capture) bool {
	v := &r.values[c.attribute]
	text := v.text
	present := v.present
	for _, captured := range *captures {
		if captured.attribute == c.attribute {
			text = captured.text
			present = true
		}
	}
	if !present {
		return false
	}
	if c.only != "" {
		return c.only == text
	}
	if c.plain != nil {
		if _, ok := c.plain[text]; ok {
			return true
		}
	}
	for i := range c.others {
		if c.others[i].matches(r, text, captures) {
			return true
		}
	}
	return false
}

// hold appends to captures what the path's pattern names.
func (cs conditions) hold(r *request, captures *[]capture) bool {
	for i := range cs {
		if !cs[i].holds(r, captures) {
			return false
		}
	}
	return true
}

// capture reports whether the path's pattern names the attribute.
func (cs conditions) capture(a attribute) bool {
	return len(cs) > 0 && slices.ContainsFunc(cs[0].patterns, func(p pattern) bool {
		return slices.ContainsFunc(p.pieces, func(part piece) bool { return part.kind == segment && part.capture == a })
	})
}

// mayOverlap says no only where it is plain that no request meets both.
func (cs conditions) mayOverlap(others conditions) bool {
	for _, c := range cs {
		i := slices.IndexFunc(others, func(other condition) bool { return other.name == c.name })
		if i < 0 {
			continue
		}
		overlaps := func(a pattern) bool { return slices.ContainsFunc(others[i].patterns, a.mayOverlap) }
		if !slices.ContainsFunc(c.patterns, overlaps) {
			return false
		}
	}
	return true
}

func (cs conditions) names(attribute string) bool {
	return slices.ContainsFunc(cs, func(c condition) bool { return c.name == attribute })
}
