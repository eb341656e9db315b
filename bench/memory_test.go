package bench

import (
	"fmt"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/time/rate"

	"github.com/weirhq/weir"
)

func xTimeRate(keys keySet) contender {
	var limiters sync.Map
	perSecond := rate.Limit(float64(keys.allowance) / year.Seconds())
	return func(_, n int) bool {
		key := keys.at(n)
		limiter, ok := limiters.Load(key)
		if !ok {
			limiter, _ = limiters.LoadOrStore(strings.Clone(key), rate.NewLimiter(perSecond, keys.allowance))
		}
		return limiter.(*rate.Limiter).Allow()
	}
}

func BenchmarkMemory(b *testing.B) {
	for _, c := range []struct {
		name string
		keys keySet
	}{{"100000-at-random", newKeySet(manyKeys).shuffled()}, {"100000-in-turn", newKeySet(manyKeys)}, {"1", newKeySet(1)}} {
		for _, callers := range []int{1, runtime.GOMAXPROCS(0)} {
			b.Run(fmt.Sprintf("keys=%s/callers=%d", c.name, callers), func(b *testing.B) {
				keys, start := c.keys, time.Now()
				limiter := newLimiter(b, keys.policy(), weir.Config{})
				ours := keys.asking(b, limiter)
				results := race(b, callers, ours, xTimeRate(keys))
				keys.audit(b, limiter, results[0].total, start)
				b.ReportMetric(1e9/median(results[0].rates), "weir-ns")
				b.ReportMetric(1e9/median(results[1].rates), "peer-ns")
				b.ReportMetric(results[0].over(results[1]), "times-faster")
				b.ReportMetric(testing.AllocsPerRun(1000, func() { ours(0, 0) }), "allocs")
			})
		}
	}
}

func liveHeap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

func BenchmarkMemoryCounterSize(b *testing.B) {
	for _, size := range []int{manyKeys, 10 * manyKeys} {
		b.Run(fmt.Sprint("keys=", size), func(b *testing.B) {
			keys := newKeySet(size)
			decide := keys.asking(b, newLimiter(b, keys.policy(), weir.Config{}))
			before := liveHeap()
			for n := range size {
				if !decide(0, n) {
					b.Fatal("a request was not admitted")
				}
			}
			b.ReportMetric((liveHeap()-before)/float64(size), "bytes/counter")
			b.ReportMetric(0, "ns/op")
			runtime.KeepAlive(decide)
		})
	}
}

// BenchmarkPolicySize has each request meet one limit of a small policy and of a
// large one. The requests go to ten of the large one's limits, or to all.
func BenchmarkPolicySize(b *testing.B) {
	const small, large = 10, 10_000
	asking := func(b *testing.B, match string, limits, asked int) contender {
		var policy strings.Builder
		policy.WriteString("limits:\n")
		for i := range limits {
			fmt.Fprintf(&policy, "  - {name: l%d, match: {%s}, per: user, rate: 1e9/365day, algorithm: token_bucket}\n", i, strings.ReplaceAll(match, "#", fmt.Sprint(i)))
		}
		limiter, ctx := newLimiter(b, policy.String(), weir.Config{}), b.Context()
		// Both policies get as many counters, so that only their own size differs.
		var requests [large][3]string
		for n := range requests {
			i := n % asked * (limits / asked)
			requests[n] = [3]string{fmt.Sprintf("/v1/service-%d/items/7", i), fmt.Sprint("tenant-", i), fmt.Sprint("user-", n)}
		}
		return func(_, n int) bool {
			r := &requests[n*7919%large]
			d, err := limiter.Allow(ctx, weir.Request{Attrs: weir.Attrs{"method", "GET", "path", r[0], "tenant", r[1], "user", r[2]}})
			return err == nil && d.Allowed && d.Limit != "baseline"
		}
	}
	for _, c := range [][2]string{{"tenant", "tenant: tenant-#"}, {"path", `method: GET, path: "/v1/service-#/items/{id}"`}} {
		b.Run("match="+c[0], func(b *testing.B) {
			results := race(b, 1, asking(b, c[1], small, small), asking(b, c[1], large, small), asking(b, c[1], large, large))
			b.ReportMetric(1e9/median(results[0].rates), "small-ns")
			b.ReportMetric(results[0].over(results[1]), "cost-ratio-ten-asked")
			b.ReportMetric(results[0].over(results[2]), "cost-ratio-all-asked")
		})
	}
}
