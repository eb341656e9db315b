package replay

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	// maxTrackedKeys bounds the denied keys that are counted, over all limits.
	maxTrackedKeys = 100_000
	// maxListedSkips bounds the skipped lines of each kind that a report lists.
	maxListedSkips = 50
)

// tally counts decisions in bounded memory.
type tally struct {
	policy      *policy.Policy
	totals      Report
	first, last int64
	limits      map[*policy.Limit]*limitTally
	tracked     int
	listed      map[SkipKind]int
}

type limitTally struct {
	applied, denied int64
	keys            map[string]*int64
	// pruned says that some keys were forgotten, so that a count may be too low.
	pruned bool
}

func newTally(p *policy.Policy) *tally {
	t := &tally{policy: p, limits: map[*policy.Limit]*limitTally{}, listed: map[SkipKind]int{}}
	for _, l := range p.AllLimits() {
		t.limits[l] = &limitTally{keys: map[string]*int64{}}
	}
	return t
}

func (t *tally) skip(s Skip) {
	t.totals.Skipped++
	if s.Kind == Late {
		t.totals.Late++
	} else {
		t.totals.Unreadable++
	}
	if t.listed[s.Kind] < maxListedSkips {
		t.listed[s.Kind]++
		t.totals.SkippedLines = append(t.totals.SkippedLines, s)
	}
}

func (t *tally) add(d *decision.Decision, now int64) {
	t.totals.Requests++
	if t.totals.Requests == 1 {
		t.first = now
	}
	t.last = now
	if d.Allowed {
		t.totals.Allowed++
	} else {
		t.totals.Denied++
	}
	if d.Delay > 0 {
		t.totals.Delayed++
	}
	for i := range d.Limits {
		result := &d.Limits[i]
		l := t.limits[result.Limit]
		l.applied++
		if result.Allowed {
			continue
		}
		l.denied++
		if count := l.keys[string(result.Key)]; count != nil {
			*count++
			continue
		}
		l.keys[string(result.Key)] = new(int64(1))
		t.tracked++
		if t.tracked > maxTrackedKeys {
			t.prune()
		}
	}
}

// prune forgets the half of the keys that have the fewest denials.
func (t *tally) prune() {
	counts := make([]int64, 0, t.tracked)
	for _, l := range t.limits {
		for _, count := range l.keys {
			counts = append(counts, *count)
		}
	}
	slices.Sort(counts)
	median := counts[len(counts)/2]
	below, _ := slices.BinarySearch(counts, median)
	ties := len(counts)/2 - below
	for _, l := range t.limits {
		maps.DeleteFunc(l.keys, func(_ string, count *int64) bool {
			if *count > median || *count == median && ties == 0 {
				return false
			}
			if *count == median {
				ties--
			}
			l.pruned = true
			t.tracked--
			return true
		})
	}
}

func (t *tally) report(top int, warnings []string) *Report {
	r := t.totals
	r.Limits = []LimitReport{}
	r.SkippedLines = append([]Skip{}, r.SkippedLines...)
	r.Warnings = []string{}
	if r.Requests > 0 {
		r.From = time.UnixMicro(t.first).UTC()
		r.To = time.UnixMicro(t.last).UTC()
		r.Warnings = append(r.Warnings, warnings...)
	}
	for _, limit := range t.policy.AllLimits() {
		l := t.limits[limit]
		if limit == t.policy.Baseline && l.applied == 0 {
			continue
		}
		keys := []KeyReport{}
		for key, count := range l.keys {
			keys = append(keys, KeyReport{t.policy.DescribeKey(limit, []byte(key)), *count})
		}
		slices.SortFunc(keys, func(a, b KeyReport) int {
			return cmp.Or(cmp.Compare(b.Denied, a.Denied), strings.Compare(a.Key, b.Key))
		})
		r.Limits = append(r.Limits, LimitReport{
			Name:         limit.Name,
			Shadow:       limit.Shadow,
			Requests:     l.applied,
			Denied:       l.denied,
			TopKeys:      keys[:min(len(keys), top)],
			TopKeysExact: !l.pruned,
		})
	}
	return &r
}
