package bench

import (
	"fmt"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/testenv"
)

// BenchmarkSplit offers two regions with equal shares demand of 90:10. It reports the
// second from which each one has 95% of the limit, and what the last five had.
func BenchmarkSplit(b *testing.B) {
	const rate, seconds = 1000, 15
	for _, c := range []struct {
		algorithm string
		demand    float64
	}{{"token_bucket", 1}, {"token_bucket", 2}, {"fixed_window", 1}, {"fixed_window", 2}} {
		b.Run(fmt.Sprintf("%s/demand=%vx", c.algorithm, c.demand), func(b *testing.B) {
			policy := fmt.Sprintf("limits: [{name: a, rate: %d/s, algorithm: %s, regions: {mode: split, shares: {eu: 50%%, us: 50%%}}}]", rate, c.algorithm)
			peers, servers := map[string][]string{}, map[string]*httptest.Server{}
			for _, name := range []string{"eu", "us"} {
				servers[name] = httptest.NewUnstartedServer(nil)
				defer servers[name].Close()
				peers[name] = []string{"http://" + servers[name].Listener.Addr().String()}
			}
			// It starts on a second, as the windows do.
			start := time.Now().Truncate(time.Second).Add(2 * time.Second)
			var admitted [seconds + 1]atomic.Int64
			var running sync.WaitGroup
			for name, share := range map[string]float64{"eu": 0.9, "us": 0.1} {
				limiter := newLimiter(b, policy, weir.Config{Store: testenv.StartRedis(b).URL(), Region: weir.Region{Name: name, Peers: peers, Token: "shared-secret"}})
				servers[name].Config.Handler = limiter.RegionHandler()
				servers[name].Start()
				running.Go(func() {
					time.Sleep(time.Until(start))
					pace(start, seconds*time.Second, c.demand*rate*share, func(int) {
						if d, err := limiter.Allow(b.Context(), weir.Request{}); err == nil && d.Allowed {
							admitted[min(time.Since(start)/time.Second, seconds)].Add(1)
						}
					})
				})
			}
			running.Wait()
			from, last := seconds, int64(0)
			for from > 0 && admitted[from-1].Load() >= rate*95/100 {
				from--
			}
			for i := range 5 {
				last += admitted[seconds-1-i].Load()
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(from), "seconds-to-95%")
			b.ReportMetric(100*float64(last)/5/rate, "%-of-limit")
		})
	}
}
