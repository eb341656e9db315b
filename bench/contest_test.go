package bench

import (
	"fmt"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
)

// entrant is one way to ask one product.
type entrant struct {
	name   string
	isPeer bool
	decide contender
	// batch is the decisions in a call, if that is more than one.
	batch int
	// server and redis are the processes that work for it. redis may be empty.
	server int
	redis  []int
	// audit fails unless the counters add up to that many calls.
	audit func(calls int64)
}

// cpuSeconds is what the processes have used, from Linux's count in hundredths.
func cpuSeconds(b *testing.B, pids ...int) (seconds float64) {
	for _, pid := range pids {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		if err != nil {
			b.Skip(err)
		}
		for _, ticks := range strings.Fields(string(stat))[13:15] {
			n, _ := strconv.ParseFloat(ticks, 64)
			seconds += n / 100
		}
	}
	return seconds
}

// standing is an entrant's result, with the processor time of its timed rounds.
type standing struct {
	result
	decisions, server, redis float64
	latencies                []time.Duration
}

// contest is a race that also measures processor time, and then latency while that many calls a second are
// offered. It reports a line for each entrant, or for those whose names match BENCH_ENTRANTS.
func contest(b *testing.B, callers int, offered float64, entrants ...entrant) {
	b.Helper()
	if only := os.Getenv("BENCH_ENTRANTS"); only != "" {
		entrants = slices.DeleteFunc(entrants, func(e entrant) bool { return !regexp.MustCompile(only).MatchString(e.name) })
	}
	standings := make([]standing, len(entrants))
	for round := range rounds + 1 {
		for i, e := range entrants {
			runtime.GC()
			s, server, redis := &standings[i], cpuSeconds(b, e.server), cpuSeconds(b, e.redis...)
			count, took := load(b, callers, int(s.total), e.decide)
			s.total += count
			if round > 0 {
				decisions := float64(count) * float64(max(e.batch, 1))
				s.rates, s.decisions = append(s.rates, decisions/took.Seconds()), s.decisions+decisions
				s.server, s.redis = s.server+cpuSeconds(b, e.server)-server, s.redis+cpuSeconds(b, e.redis...)-redis
			}
		}
	}
	// One stall of the machine can set the p99 of a few rounds, so a comparison needs more of them.
	latencyRounds := rounds
	if slices.ContainsFunc(entrants, func(e entrant) bool { return e.isPeer }) {
		latencyRounds = 3 * rounds
	}
	for range latencyRounds {
		for i, e := range entrants {
			s := &standings[i]
			latencies := offer(b, callers, int(s.total), offered/float64(max(e.batch, 1)), e.decide)
			s.latencies, s.total = append(s.latencies, latencies...), s.total+int64(len(latencies))
		}
	}
	for i, e := range entrants {
		s := &standings[i]
		if e.audit != nil {
			e.audit(s.total)
		}
		b.Run(e.name, func(b *testing.B) {
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(s.rates), "decisions/s")
			b.ReportMetric(1e6*s.server/s.decisions, "cpu-µs")
			if e.redis != nil {
				b.ReportMetric(1e6*s.redis/s.decisions, "cpu-redis-µs")
			}
			b.ReportMetric(percentile(s.latencies, 50), "p50-ms")
			b.ReportMetric(percentile(s.latencies, 99), "p99-ms")
			for j, peer := range entrants {
				if peer.isPeer && !e.isPeer {
					b.ReportMetric(s.over(standings[j].result), "x-"+peer.name)
				}
			}
		})
	}
}

// offer keeps to its rate however slow the answers are, so a call's time includes any wait for a free caller.
func offer(b *testing.B, callers, first int, rate float64, decide contender) []time.Duration {
	type call struct {
		n    int
		made time.Time
	}
	calls, latencies := make(chan call, int(rate)+1), make([][]time.Duration, callers)
	var running sync.WaitGroup
	for caller := range callers {
		running.Go(func() {
			for c := range calls {
				if !decide(caller, first+c.n) {
					b.Error("a request was not admitted")
				}
				latencies[caller] = append(latencies[caller], time.Since(c.made))
			}
		})
	}
	pace(time.Now(), roundTime, rate, func(n int) { calls <- call{n, time.Now()} })
	close(calls)
	running.Wait()
	return slices.Concat(latencies...)
}

// pace sends what is due each millisecond.
func pace(start time.Time, span time.Duration, rate float64, send func(n int)) {
	for n := 0; time.Since(start) < span; time.Sleep(time.Millisecond) {
		for due := int(rate * min(time.Since(start), span).Seconds()); n < due; n++ {
			send(n)
		}
	}
}

// percentile is in milliseconds.
func percentile(all []time.Duration, p int) float64 {
	slices.Sort(all)
	return all[len(all)*p/100].Seconds() * 1000
}
