package bench

import (
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/testenv"
)

// BenchmarkPausedRedis keeps to its rate however slow the answers are. The store
// counts as known to be down from the last call that waited for it.
func BenchmarkPausedRedis(b *testing.B) {
	const rate, timeout = 10_000, 100 * time.Millisecond
	server, keys := testenv.StartRedis(b), newKeySet(manyKeys).shuffled()
	limiter := newLimiter(b, keys.policy(), weir.Config{Store: server.URL(), StoreTimeout: timeout, RecoveryRamp: -1})
	healthy := keys.asking(b, limiter)
	var before, after []time.Duration
	var known []float64
	for range rounds {
		testenv.Eventually(b, "exact answers", func() bool { return healthy(0, 0) })
		began, took := make([]time.Duration, rate), make([]time.Duration, rate)
		var calls sync.WaitGroup
		server.Signal(syscall.SIGSTOP)
		time.Sleep(time.Millisecond)
		start, sent := time.Now(), 0
		pace(start, time.Second, rate, func(n int) {
			sent++
			calls.Go(func() {
				began[n] = time.Since(start)
				d, err := limiter.Allow(b.Context(), weir.Request{Attrs: weir.Attrs{"user", keys.at(n)}})
				took[n] = time.Since(start) - began[n]
				if err != nil || !d.Allowed || !d.Degraded {
					b.Errorf("got %+v, %v", d, err)
				}
			})
		})
		calls.Wait()
		server.Signal(syscall.SIGCONT)
		last := sent - 1
		for took[last] < timeout/10 {
			last--
		}
		// Calls that came just before the breaker opened waited less than that.
		edge, _ := slices.BinarySearch(began[:sent], began[last]+took[last])
		before, after, known = append(before, took[:edge]...), append(after, took[edge:sent]...), append(known, began[edge].Seconds()*1000)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(percentile(before, 99), "p99-ms-until-known")
	b.ReportMetric(percentile(after, 99), "p99-ms-once-known")
	b.ReportMetric(median(known), "ms-until-known")
}
