package model

import (
	"math"
	"sort"
	"time"
)

// never is a time later than any in a history, and small enough to add to without overflow.
const never = time.Duration(math.MaxInt64 / 4)

// span is an interval of a run's time, including both ends.
type span struct{ from, to time.Duration }

func (s span) overlaps(other span) bool { return s.from <= other.to && other.from <= s.to }

// spans is a set of moments, as sorted spans that do not touch.
type spans []span

// add adds a span to the set. Spans must be added in order of their start.
func (s *spans) add(next span) {
	if last := len(*s) - 1; last >= 0 && (*s)[last].to >= next.from {
		(*s)[last].to = max((*s)[last].to, next.to)
		return
	}
	*s = append(*s, next)
}

// since returns the set without the spans that ended before the moment.
func (s spans) since(moment time.Duration) spans {
	return s[sort.Search(len(s), func(i int) bool { return s[i].to >= moment }):]
}

// covers reports whether every moment between from and to is in the set.
func (s spans) covers(from, to time.Duration) bool {
	rest := s.since(from)
	return len(rest) > 0 && rest[0].from <= from && to <= rest[0].to
}

// after returns the moment at which the set's spans since from add up to length. It returns never
// if they do not.
func (s spans) after(from, length time.Duration) time.Duration {
	for _, next := range s.since(from) {
		start := max(from, next.from)
		if next.to-start >= length {
			return start + length
		}
		length -= next.to - start
	}
	return never
}
