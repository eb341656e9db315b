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
