package memory

import (
	"math"
	"math/bits"

	"github.com/weirhq/weir/internal/limit/algorithm"
)

// grade says how much of its quota a counter had used at its latest request. It is recorded at each
// request, since a slot does not hold its rule, which an override may have set.
type grade uint8

const (
	// gradeLeast is the lowest grade that stands for a share. Lower grades belong to counters from
	// a snapshot that has no grades. Such a grade is the bit length of the amount used, which may
	// or may not be the whole quota.
	gradeLeast grade = 64
	// gradeWhole stands for the whole quota. From gradeLeast to gradeWhole, a grade is a share
	// rounded up, with eight steps for each doubling. Those steps are the top bits of a float32.
	gradeWhole grade = 254
	// gradeSpent says that the latest request would not fit again.
	gradeSpent grade = 255

	gradeShift  = 20
	gradeOffset = 127*8 - int(gradeWhole)
)

// gradeOf returns a counter's grade, from what its rule reports and from the cost of the latest
// request.
func gradeOf(rule *algorithm.Rule, remaining, reset, cost int64) grade {
	switch {
	case remaining == 0:
		return gradeSpent
	case rule.Kind == algorithm.LeakyBucket:
		return gradeOfShare(reset, max(rule.Period, reset, 1))
	case remaining < cost && cost <= rule.Limit:
		return gradeSpent
	}
	return gradeOfShare(rule.Limit-remaining, rule.Limit)
}

// gradeOfShare returns the grade of the share used/of.
func gradeOfShare(used, of int64) grade {
	steps := (math.Float32bits(float32(used)/float32(of)) + 1<<gradeShift - 1) >> gradeShift
	return grade(min(max(int(steps)-gradeOffset, int(gradeLeast)), int(gradeWhole)))
}

// gradeOfAmount returns the grade of a counter whose quota is not known.
func gradeOfAmount(amount int64) grade { return grade(bits.Len64(uint64(max(amount, 0)))) }

// mayBeSpent reports whether dropping the counter could let in a caller who is denied.
func (g grade) mayBeSpent() bool { return g == gradeSpent || g < gradeLeast }

// share returns an upper bound on the share of the quota that was used. The bound is at most an
// eighth too high.
func (g grade) share() float64 {
	if g.mayBeSpent() {
		return 1
	}
	return float64(math.Float32frombits(uint32(int(g)+gradeOffset) << gradeShift))
}

// standing holds the facts that decide whether a full store evicts a counter.
type standing struct {
	grade grade
	// birth is how many quarters of the store were full when the counter was created.
	birth uint8
	// idle is how many rounds of eviction have passed since the counter's latest request.
	idle uint8
}

const (
	lastBirth = 3
	maxIdle   = 7
)

func (s *slot) standing() standing {
	return standing{grade: s.grade, birth: s.flags >> birthShift & lastBirth, idle: s.flags >> idleShift}
}

func (s *slot) setStanding(to standing) {
	s.grade = to.grade
	s.flags = s.flags&(1<<birthShift-1) | to.birth<<birthShift | to.idle<<idleShift
}

// noteRequest records a request for the counter: it stores how much of the quota is used, and marks
// the counter as not idle.
func (s *slot) noteRequest(g grade) {
	s.grade = g
	s.flags &= 1<<idleShift - 1
}
