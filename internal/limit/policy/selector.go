package policy

import (
	"slices"
	"strings"
	"sync"

	"github.com/weirhq/weir/internal/base/yamlfile"
)

// Selector picks the first of some matches on method, host and path, which it
// reads as a policy does. It is safe for concurrent use.
type Selector struct {
	// policy has a limit for each match, and nothing else.
	policy  *Policy
	scratch sync.Pool
}

// Target is what a Selector looks at.
type Target struct{ Method, Host, Path string }

// NewSelector notes any fault with the reader. A nil match takes all.
func NewSelector(r *yamlfile.Reader, matches []*yamlfile.Node) *Selector {
	p := &parser{Reader: *r, policy: &Policy{}}
	p.policy.attributes.add(attributePath)
	for _, n := range matches {
		p.Fields(n, "match", attributeMethod, attributeHost, attributePath)
		p.policy.Limits = append(p.policy.Limits, &Limit{match: p.parseConditions(n, "match")})
	}
	p.policy.foldPaths()
	*r = p.Reader
	return &Selector{policy: p.policy, scratch: sync.Pool{New: func() any { return &Evaluation{} }}}
}

func (s *Selector) load(t Target) *Evaluation {
	e := s.scratch.Get().(*Evaluation)
	pairs := []string{attributeMethod, t.Method, attributeHost, t.Host, attributePath, t.Path}
	e.request.load(&s.policy.attributes, pairs)
	e.captures = e.captures[:0]
	return e
}

// First gives -1 if none matches.
func (s *Selector) First(t Target) int {
	e := s.load(t)
	defer s.scratch.Put(e)
	return slices.IndexFunc(s.policy.Limits, func(l *Limit) bool { return e.meets(l.match) })
}

// Others are the first matches under the other ways that servers read a path; see loose_path.go.
// There are none for a path that all read alike.
func (s *Selector) Others(t Target) (found []int) {
	if s.policy.foldedIndex == nil && hasOneReading(t.Path) {
		return nil
	}
	e := s.load(t)
	defer s.scratch.Put(e)
	path := &e.request.values[0].text
	for _, reading := range append(readings(t.Path, *path), *path) {
		*path = reading
		found = append(found, slices.IndexFunc(s.policy.Limits, func(l *Limit) bool { return e.meets(l.match) }))
		*path = strings.ToLower(reading)
		found = append(found, slices.IndexFunc(s.policy.Limits, func(l *Limit) bool { return e.meets(l.foldedMatch) }))
	}
	return slices.DeleteFunc(found, func(i int) bool { return i < 0 })
}

// Segment reports whether a match takes the path, whatever the method and host, and gives the segment of that name.
func (s *Selector) Segment(match int, path, name string) (segment string, matches bool) {
	cs := s.policy.Limits[match].match
	if len(cs) == 0 || cs[0].name != attributePath {
		return "", true
	}
	e := s.load(Target{Path: path})
	defer s.scratch.Put(e)
	matches = cs[0].holds(&e.request, &e.captures)
	for _, c := range e.captures {
		if s.policy.attributes.names[c.attribute] == name {
			segment = strings.Clone(c.text)
		}
	}
	return segment, matches
}

// Spellings returns the paths that a match takes, and that some server would take this one for.
// They are in their normal form. For a path that all servers read alike there is at most one.
func (s *Selector) Spellings(match int, path string) (spellings []string) {
	normal := NormalPath(path)
	candidates := append([]string{normal}, readings(path, normal)...)
	if s.policy.foldedIndex != nil || !hasOneReading(path) {
		for _, reading := range candidates {
			for _, written := range s.Named(match, attributePath) {
				candidates = append(candidates, inCaseOf(written, reading))
			}
		}
	}
	for _, candidate := range candidates {
		if _, matches := s.Segment(match, candidate, ""); matches && !slices.Contains(spellings, candidate) {
			spellings = append(spellings, candidate)
		}
	}
	return spellings
}

// inCaseOf gives the fixed parts of a path the letter case that they have in a pattern.
func inCaseOf(pattern, path string) string {
	segments := strings.Split(path, "/")
	for i, written := range strings.Split(strings.TrimSuffix(pattern, "*"), "/") {
		if i < len(segments) && len(segments[i]) >= len(written) &&
			strings.EqualFold(segments[i][:len(written)], written) {
			segments[i] = written + segments[i][len(written):]
		}
	}
	return strings.Join(segments, "/")
}

// SinglesOutOtherMethods reports whether a match names methods, and POST is not among them.
func (s *Selector) SinglesOutOtherMethods() bool { return s.policy.singlesOutOtherMethods() }

// Captures reports whether a match's path has a segment of that name.
func (s *Selector) Captures(match int, name string) bool {
	a, ok := s.policy.attributes.find(name)
	return ok && s.policy.Limits[match].match.capture(a)
}

// Named gives the patterns that a match has for an attribute, or nil.
func (s *Selector) Named(match int, attribute string) (texts []string) {
	for _, c := range s.policy.Limits[match].match {
		for _, p := range c.patterns {
			if c.name == attribute {
				texts = append(texts, p.text)
			}
		}
	}
	return texts
}

// Hides reports whether it is plain that the first match takes all that the second would.
func (s *Selector) Hides(first, second int) bool {
	later := s.policy.Limits[second].match
	for _, c := range s.policy.Limits[first].match {
		i := slices.IndexFunc(later, func(other condition) bool { return other.name == c.name })
		takes := func(text string) bool {
			return slices.ContainsFunc(c.patterns, func(p pattern) bool {
				return p.text == text ||
					strings.HasSuffix(p.text, "*") && strings.HasPrefix(text, strings.TrimSuffix(p.text, "*"))
			})
		}
		if i < 0 || slices.ContainsFunc(later[i].patterns, func(p pattern) bool { return !takes(p.text) }) {
			return false
		}
	}
	return true
}
