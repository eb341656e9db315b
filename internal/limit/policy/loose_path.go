package policy

import (
	"bytes"
	"cmp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Servers interpret a path in more ways than the standard allows, and an end user may pick a
// spelling that escapes a limit. So when Evaluation.LoosePath is set, a request is also subject to
// the limits that would apply under those other interpretations, which this file calls readings.

// readings returns the other ways to read a raw path whose normal form is strict. One keeps dot
// segments, as Go and Express do when they route. Others treat escaped slashes, backslashes and
// ;parameters as nginx, IIS and Tomcat do.
func readings(raw, strict string) (others []string) {
	if !strings.ContainsAny(raw, `%\;`) && !strings.Contains(raw, "/.") {
		return nil
	}
	withDots := string(appendPath(nil, raw, keepDots))
	loose := withoutParameters(withDots)
	looseNormal := string(appendNormalPath(nil, loose))
	looseWithDots := string(appendPath(nil, loose, keepDots))
	for _, reading := range []string{withDots, looseNormal, looseWithDots} {
		if reading != strict && !slices.Contains(others, reading) {
			others = append(others, reading)
		}
	}
	return others
}

// withoutParameters drops each ;parameter, and takes escaped slashes and backslashes for slashes.
func withoutParameters(path string) string {
	segments := strings.Split(strings.NewReplacer("%2F", "/", `\`, "/").Replace(path), "/")
	for i := range segments {
		segments[i], _, _ = strings.Cut(segments[i], ";")
	}
	return strings.Join(segments, "/")
}

// PlainPath is like NormalPath, but also drops ;parameters, and turns escaped slashes and
// backslashes into slashes. So it gives one result for paths that differ only in those ways.
func PlainPath(path string) string {
	normal := NormalPath(path)
	if !strings.ContainsAny(normal, `%\;`) {
		return normal
	}
	return NormalPath(withoutParameters(normal))
}

// hasOneReading reports whether all servers interpret the path alike: it is ASCII with no capital
// letter, and has nothing for which the function readings returns another form.
func hasOneReading(raw string) bool {
	isPlain := func(r rune) bool {
		return r < utf8.RuneSelf && !unicode.IsUpper(r) && r != '%' && r != '\\' && r != ';'
	}
	return !strings.ContainsFunc(raw, func(r rune) bool { return !isPlain(r) }) && !strings.Contains(raw, "/.")
}

// applyLoosely adds the limits that would apply if a server interpreted the path differently, or
// ignored its letter case. It reports whether any of those limits is enforced.
func (p *Policy) applyLoosely(e *Evaluation, now int64) (enforced bool) {
	a, ok := p.attributes.find(attributePath)
	if !ok || !e.request.values[a].present {
		return false
	}
	path := &e.request.values[a].text
	strict := *path
	others := readings(e.request.rawPath, strict)
	for _, reading := range others {
		*path = reading
		for _, i := range p.limitIndex.candidates(&e.request, nil, &e.candidates) {
			enforced = p.applyAgain(e, p.Limits[i], p.Limits[i].match, now) || enforced
		}
	}
	// Express and ASP.NET ignore letter case. That only adds limits: an except or an
	// exemption with capitals must still hold, and ids that differ in case stay apart.
	for _, reading := range append(others, strict) {
		lower := strings.ToLower(reading)
		if lower == reading && p.foldedIndex == nil {
			continue
		}
		*path = lower
		for _, i := range cmp.Or(p.foldedIndex, &p.limitIndex).candidates(&e.request, nil, &e.candidates) {
			l := p.Limits[i]
			*path = reading
			e.captures = e.captures[:0]
			matchedAlready := e.meets(l.match)
			*path = lower
			if !matchedAlready {
				enforced = p.applyAgain(e, l, l.foldedMatch, now) || enforced
			}
		}
	}
	*path = strict
	return enforced
}

// applyAgain is like apply, for another interpretation of the request's path, method or route. It
// reports whether the limit applies and is enforced. A counter that is already in e.Applied is
// charged only once, under the strictest quota that any interpretation gives it.
func (p *Policy) applyAgain(e *Evaluation, l *Limit, match conditions, now int64) (enforced bool) {
	if e.needsMethodMatch && !match.names(attributeMethod) {
		return false
	}
	n := len(e.Applied)
	enforced = p.apply(e, l, match, now) && !l.Shadow
	if len(e.Applied) == n {
		return enforced
	}
	added := e.Applied[n]
	isSameCounter := func(a Applied) bool { return a.Limit == l && bytes.Equal(a.Key, added.Key) }
	if i := slices.IndexFunc(e.Applied[:n], isSameCounter); i >= 0 {
		e.Applied = e.Applied[:n]
		if added.Quota.isStricter(e.Applied[i].Quota) {
			e.Applied[i].Quota = added.Quota
			e.Applied[i].Floor = max(added.Floor, e.Applied[i].Floor)
		}
	}
	return enforced
}

// isStricter reports whether q has a lower rate than other, or the same rate and a lower burst.
func (q *Quota) isStricter(other *Quota) bool {
	byRate := cmp.Compare(q.Rule.PerSecond(), other.Rule.PerSecond())
	byBurst := cmp.Compare(q.Rule.Limit, other.Rule.Limit)
	return cmp.Or(byRate, byBurst) < 0
}

// foldPaths gives each limit a copy of its match with lower-case paths, as foldedMatch. It builds
// foldedIndex over the copies if any differs from the original.
func (p *Policy) foldPaths() {
	differs := false
	for _, l := range p.Limits {
		l.foldedMatch = l.match
		if len(l.match) == 0 || l.match[0].name != attributePath {
			continue
		}
		folded := condition{attribute: l.match[0].attribute, name: attributePath}
		hasCapitals := false
		for _, written := range l.match[0].patterns {
			lower := pattern{text: strings.ToLower(written.text), pieces: slices.Clone(written.pieces)}
			for i := range lower.pieces {
				lower.pieces[i].text = strings.ToLower(lower.pieces[i].text)
			}
			folded.patterns = append(folded.patterns, lower)
			hasCapitals = hasCapitals || lower.text != written.text
		}
		folded.others = folded.patterns
		if hasCapitals {
			l.foldedMatch = append(conditions{folded}, l.match[1:]...)
			differs = true
		}
	}
	if differs {
		p.foldedIndex = new(newIndex(p.Limits, func(l *Limit) conditions { return l.foldedMatch }))
	}
}
