package policy

import (
	"slices"
)

// condition is one entry of a match. It holds if the attribute is present and matches any of the
// patterns.
type condition struct {
	attribute attribute
	// only is the text of the condition's pattern, if there is just one and it is plain text.
	only string
	// plain is the set of the plain-text patterns, if the condition has many patterns. Otherwise it
	// is nil.
	plain map[string]struct{}
	// others has the patterns that are not in the fields only and plain.
	others []pattern

	// name and patterns are the whole condition as written, for indexing and describing it.
	name     string
	patterns []pattern
}

// conditions is a match: all its conditions must hold. The condition on the path comes first, so
// that the others can see the segments that it captures.
type conditions []condition

// holds reports whether the request meets the condition. A captured segment takes the place of the
// request's attribute of the same name.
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

// hold reports whether the request meets every condition, and appends the path's named segments to
// captures.
func (cs conditions) hold(r *request, captures *[]capture) bool {
	for i := range cs {
		if !cs[i].holds(r, captures) {
			return false
		}
	}
	return true
}

// capture reports whether a pattern of the path captures the attribute.
func (cs conditions) capture(a attribute) bool {
	return len(cs) > 0 && slices.ContainsFunc(cs[0].patterns, func(p pattern) bool {
		return slices.ContainsFunc(p.pieces, func(part piece) bool { return part.kind == segment && part.capture == a })
	})
}

// mayOverlap reports whether one request could meet both matches. It is false only where that is
// clearly impossible.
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

// names reports whether there is a condition on the attribute.
func (cs conditions) names(attribute string) bool {
	return slices.ContainsFunc(cs, func(c condition) bool { return c.name == attribute })
}
