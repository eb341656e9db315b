package impact

import (
	"maps"
	"math"
	"slices"

	"github.com/weirhq/weir/internal/api/fleet"
)

const (
	// leastTimed is how many latencies each side needs for a verdict on its p99.
	leastTimed = 300
	// chance would give a G statistic above this once in a thousand times.
	chance = 10.83
	// leastChange is the share by which two rates must differ to matter.
	leastChange = 0.05
)

// Verdict says how the new side differs from the old.
type Verdict string

// The verdicts.
const (
	Higher        Verdict = "higher"
	Lower         Verdict = "lower"
	NoClearChange Verdict = "no_clear_change"
	TooLittleData Verdict = "too_little_data"
	NoData        Verdict = "no_data"
)

// Measure is one figure on both sides. A side that cannot give it has nil.
type Measure struct {
	Name string `json:"name"`
	// Outcome is the label that the measure named outcome counts.
	Outcome string `json:"outcome,omitempty"`
	// Unit is per_1000, of requests, or ms.
	Unit    string   `json:"unit"`
	Old     *float64 `json:"old"`
	New     *float64 `json:"new"`
	Verdict Verdict  `json:"verdict"`
}

func measures(old, next *fleet.Counts) []Measure {
	rate := func(name string, count func(*fleet.Counts) int64, isKnown func(*fleet.Counts) bool) Measure {
		m := Measure{Name: name, Unit: "per_1000", Verdict: TooLittleData}
		perThousand := func(c *fleet.Counts) *float64 {
			if c.Requests == 0 || !isKnown(c) {
				return nil
			}
			return new(math.Round(1e6*float64(count(c))/float64(c.Requests)) / 1000)
		}
		m.Old, m.New = perThousand(old), perThousand(next)
		switch {
		case m.Old == nil && old.Requests > 0 || m.New == nil && next.Requests > 0:
			m.Verdict = NoData
		case min(old.Requests, next.Requests) >= LeastRequests:
			m.Verdict = judge(count(old), old.Requests, count(next), next.Requests)
		}
		return m
	}
	always := func(*fleet.Counts) bool { return true }
	// A side that admitted nothing is known to have sent nothing upstream.
	hasAnswers := func(c *fleet.Counts) bool {
		return c.Answers > 0 || c.Denied == c.Requests && old.Answers+next.Answers > 0
	}
	all := []Measure{
		rate("denials", func(c *fleet.Counts) int64 { return c.Denied }, always),
		rate("false_denials", func(c *fleet.Counts) int64 { return c.Wrong }, always),
		rate("upstream_answers", func(c *fleet.Counts) int64 { return c.Answers }, hasAnswers),
		rate("upstream_5xx", func(c *fleet.Counts) int64 { return c.Errors }, hasAnswers),
		p99(old.Latency, next.Latency),
		rate("overloads", func(c *fleet.Counts) int64 { return c.Overloads }, always),
		rate("store_operations", func(c *fleet.Counts) int64 { return c.StoreOperations }, always),
	}
	outcomes := slices.Concat(slices.Collect(maps.Keys(old.Outcomes)), slices.Collect(maps.Keys(next.Outcomes)))
	slices.Sort(outcomes)
	for _, outcome := range slices.Compact(outcomes) {
		m := rate(
			"outcome",
			func(c *fleet.Counts) int64 { return c.Outcomes[outcome] },
			func(c *fleet.Counts) bool { return len(c.Outcomes) > 0 || hasAnswers(c) },
		)
		m.Outcome = outcome
		all = append(all, m)
	}
	return all
}

// judge is a G-test of two rates, which holds up where one side is far smaller, or events are few.
func judge(oldEvents, oldTotal, newEvents, newTotal int64) Verdict {
	oldRate := float64(oldEvents) / float64(oldTotal)
	newRate := float64(newEvents) / float64(newTotal)
	pooled := float64(oldEvents+newEvents) / float64(oldTotal+newTotal)
	g := 0.0
	if oldEvents > 0 {
		g += 2 * float64(oldEvents) * math.Log(oldRate/pooled)
	}
	if newEvents > 0 {
		g += 2 * float64(newEvents) * math.Log(newRate/pooled)
	}
	switch {
	case g < chance || math.Abs(newRate-oldRate) < leastChange*oldRate:
		return NoClearChange
	case newRate > oldRate:
		return Higher
	}
	return Lower
}

// beyond counts the latencies in the buckets after that one.
func beyond(latency map[int]int64, bucket int) (n int64) {
	for b, count := range latency {
		if b > bucket {
			n += count
		}
	}
	return n
}

// p99 differs if the buckets are apart, and the slower side has clearly more answers beyond the other's.
func p99(old, next map[int]int64) Measure {
	m := Measure{Name: "upstream_p99", Unit: "ms", Verdict: NoClearChange}
	find := func(latency map[int]int64) (bucket int, total int64, milliseconds *float64) {
		total = beyond(latency, -1)
		for _, bucket = range slices.Sorted(maps.Keys(latency)) {
			if beyond(latency, bucket) <= total/100 {
				return bucket, total, new(float64(fleet.LatencyOf(bucket).Microseconds()/10) / 100)
			}
		}
		return 0, 0, nil
	}
	oldBucket, oldTotal, oldValue := find(old)
	newBucket, newTotal, newValue := find(next)
	m.Old = oldValue
	m.New = newValue
	switch {
	case oldTotal == 0 || newTotal == 0:
		m.Verdict = NoData
	case min(oldTotal, newTotal) < leastTimed:
		m.Verdict = TooLittleData
	case max(oldBucket, newBucket)-min(oldBucket, newBucket) > 1:
		lower := min(oldBucket, newBucket)
		m.Verdict = judge(beyond(old, lower), oldTotal, beyond(next, lower), newTotal)
	}
	return m
}
