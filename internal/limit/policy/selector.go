package policy

import (
	"slices"
	"strings"
	"sync"

	"github.com/weirhq/weir/internal/base/yamlfile"
)

// Selector finds which of a list of matches a request meets, by method, host and path. It
// interprets matches and requests as a policy does. It is safe for concurrent use.
type Selector struct {
	// policy has a limit for each match, and nothing else.
	policy  *Policy
	scratch sync.Pool
}

// Target has the parts of a request that a Selector matches on.
type Target struct{ Method, Host, Path string }

// NewSelector compiles the matches, and records any problem with r. A nil match accepts every
// request. The Selector's methods identify a match by its index in matches.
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

// load returns a scratch Evaluation with the target's attributes. The caller must put it back in
// s.scratch.
func (s *Selector) load(t Target) *Evaluation {
	e := s.scratch.Get().(*Evaluation)
	pairs := []string{attributeMethod, t.Method, attributeHost, t.Host, attributePath, t.Path}
	e.request.load(&s.policy.attributes, pairs)
	e.captures = e.captures[:0]
	return e
}

// First returns the index of the first match that the target meets, or -1 if there is none.
func (s *Selector) First(t Target) int {
	e := s.load(t)
	defer s.scratch.Put(e)
	return slices.IndexFunc(s.policy.Limits, func(l *Limit) bool { return e.meets(l.match) })
}

// Others returns the index of the first match under each way that a server might read the target's
// path, with and without regard to case; see loose_path.go. The result may have repeats. It is nil
// if all servers read the path alike.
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

// Segment reports whether the match accepts the path, whatever the method and host. It also returns
// the value of the path segment with that name, if the match captures one.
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

// Spellings returns the normalised paths that some server could take this path for, and that the
// match accepts. For a path that all servers read alike, there is at most one.
func (s *Selector) Spellings(match int, path string) (spellings []string) {
	normal := NormalPath(path)
	candidates := append([]string{normal}, readings(path, normal)...)
	if s.policy.foldedIndex != nil || !hasOneReading(path) {
		for _, reading := range candidates {
			for _, written := range s.Patterns(match, attributePath) {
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

// inCaseOf returns the path with its fixed parts in the letter case that they have in the pattern.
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

// SinglesOutOtherMethods reports whether some match lists methods without POST, so that a method
// override in a POST could select it.
func (s *Selector) SinglesOutOtherMethods() bool { return s.policy.singlesOutOtherMethods() }

// Captures reports whether the match's path has a named segment of that name.
func (s *Selector) Captures(match int, name string) bool {
	a, ok := s.policy.attributes.find(name)
	return ok && s.policy.Limits[match].match.capture(a)
}

// Patterns returns the patterns that the match has for the attribute, or nil if it has none.
func (s *Selector) Patterns(match int, attribute string) (texts []string) {
	for _, c := range s.policy.Limits[match].match {
		for _, p := range c.patterns {
			if c.name == attribute {
				texts = append(texts, p.text)
			}
		}
	}
	return texts
}

// Covers reports whether the first match clearly accepts every request that the second does. It may
// report false for a match that does.
func (s *Selector) Covers(first, second int) bool {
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
