package bench

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/testenv"
)

// window is a policy of one fixed window. From a day up, that is a budget.
func (k keySet) window(period string) string {
	return fmt.Sprintf("limits: [{name: plan, per: user, rate: %d/%s, algorithm: fixed_window}]", k.allowance, period)
}

// BenchmarkBudgetCost races a budget against a window that is just too short to be one. It then
// adds a second node, and measures what the scans of the two cost while no request comes.
func BenchmarkBudgetCost(b *testing.B) {
	keys := newKeySet(manyKeys).shuffled()
	var entrants []entrant
	var server *testenv.Redis
	for _, period := range []string{"23h", "month"} {
		server = testenv.StartRedis(b)
		limiter := newLimiter(b, keys.window(period), weir.Config{Store: server.URL(), DataDir: b.TempDir()})
		entrants = append(entrants, entrant{name: period, isPeer: period == "23h", decide: keys.asking(b, limiter), server: os.Getpid(), redis: []int{server.Pid()}})
	}
	contest(b, callers, offeredTo(callers), entrants...)

	b.Run("idle", func(b *testing.B) {
		const span = 10 * time.Second
		newLimiter(b, keys.window("month"), weir.Config{Store: server.URL()})
		time.Sleep(span / 2) // for its first copy
		before := cpuSeconds(b, server.Pid())
		time.Sleep(span)
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(100*(cpuSeconds(b, server.Pid())-before)/span.Seconds(), "redis-cpu-%")
	})
}

// BenchmarkBudgetRestore times a flush of Redis until the first exact answer, and then checks that
// every counter is back.
func BenchmarkBudgetRestore(b *testing.B) {
	for _, size := range []int{1000, 100_000, 1_000_000} {
		b.Run(fmt.Sprintf("counters=%d", size), func(b *testing.B) {
			server, keys := testenv.StartRedis(b), newKeySet(size)
			limiter := newLimiter(b, keys.window("month"), weir.Config{Store: server.URL(), DataDir: b.TempDir()})
			before := liveHeap()
			keys.useEach(b, limiter)
			time.Sleep(time.Second)
			copySize := liveHeap() - before

			var took []float64
			for range rounds {
				server.Do(b, "FLUSHALL", "SYNC")
				start := time.Now()
				for !isExact(b, limiter) {
					time.Sleep(time.Millisecond)
				}
				took = append(took, time.Since(start).Seconds())
				time.Sleep(time.Second)
			}
			wantCounted(b, int64(size), keys.used(b, limiter), 0)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(took), "s-to-restore")
			b.ReportMetric(copySize/float64(size), "bytes-each")
		})
	}
}

func isExact(b *testing.B, limiter *weir.Limiter) bool {
	d, err := limiter.Allow(b.Context(), weir.Request{Attrs: weir.Attrs{"user", "probe"}, Peek: true})
	if err != nil {
		b.Fatal(err)
	}
	return d.Allowed && !d.Degraded
}
