package policy

import (
	"slices"
	"strings"
)

// Servers read a path in more ways than the standard has, and an end user may
// pick whichever escapes a limit. So such a path also meets the limits that it
// would under those other readings.

// looseReading takes an escaped slash and a backslash for slashes, as nginx and
// IIS do, and drops ;parameters, as Tomcat does.
func looseReading(path string) string {
	if !strings.ContainsAny(path, `%\;`) {
		return path
	}
	segments := strings.Split(strings.NewReplacer("%2F", "/", `\`, "/").Replace(path), "/")
	for i := range segments {
		segments[i], _, _ = strings.Cut(segments[i], ";")
	}
	return string(appendNormalPath(nil, strings.Join(segments, "/")))
}

// applyLoosely reports whether it found an enforced limit.
func (p *Policy) applyLoosely(e *Evaluation, now int64) (enforced bool) {
	a, ok := p.attributes.find(attributePath)
	if !ok {
		return false
	}
	path := &e.request.values[a]
	strict := path.text
	loose := looseReading(strict)
	lower := strings.ToLower(loose)
	if lower == strict {
		return false
	}
	path.text = loose
	enforced = loose != strict && p.applyOthers(e, now, func(*Limit) bool { return false })
	// Express and ASP.NET ignore letter case. That only adds matches: an except or
	// an exemption that is written with capitals must still hold.
	path.text = lower
	enforced = lower != loose && p.applyOthers(e, now, func(l *Limit) bool {
		path.text, e.captures = loose, e.captures[:0]
		defer func() { path.text = lower }()
		return e.meets(l.match)
	}) || enforced
	path.text = strict
	return enforced
}

func (p *Policy) applyOthers(e *Evaluation, now int64, skip func(*Limit) bool) (enforced bool) {
	for _, i := range p.limitIndex.candidates(&e.request, nil, &e.candidates) {
		l := p.Limits[i]
		if !slices.ContainsFunc(e.Applied, func(a Applied) bool { return a.Limit == l }) && !skip(l) && p.apply(e, l, now) && !l.Shadow {
			enforced = true
		}
	}
	return enforced
}
