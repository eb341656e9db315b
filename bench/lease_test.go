package bench

import (
	"fmt"
	"regexp"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-redis/redis_rate/v10"
	goredis "github.com/redis/go-redis/v9"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/testenv"
)

const (
	hotRate   = 100_000
	hotPolicy = "limits: [{name: hot, per: user, rate: 100k/s, burst: 100k, accuracy: leased}]"
	maxError  = hotRate / 20
)

// infoSum adds up the numbers that follow the pattern in a section of INFO.
func infoSum(b *testing.B, section, pattern string, servers ...*testenv.Redis) (sum float64) {
	for _, server := range servers {
		for _, found := range regexp.MustCompile(pattern+`([\d.]+)`).FindAllStringSubmatch(server.Text(b, "INFO", section), -1) {
			n, _ := strconv.ParseFloat(found[1], 64)
			sum += n
		}
	}
	return sum
}

func scriptCalls(b *testing.B, servers ...*testenv.Redis) float64 {
	return infoSum(b, "commandstats", `cmdstat_eval(?:sha)?:calls=`, servers...)
}

// followBucket charges an exact bucket for the count's growth until the span ends, and
// gives the most that it ever held. It reads the count each millisecond.
func followBucket(start time.Time, span time.Duration, rate float64, count *atomic.Int64) (peak float64) {
	var level float64
	var counted int64
	for last := start; time.Since(start) < span; time.Sleep(time.Millisecond) {
		before, total := time.Now(), count.Load()
		level += float64(total - counted)
		// The admissions may have come at any time since the last reading.
		peak = max(peak, level-rate*time.Since(last).Seconds())
		level, counted, last = max(level-rate*before.Sub(last).Seconds(), 0), total, before
	}
	return peak
}

// BenchmarkLeasedFleet gives four nodes 70, 20, 9 and 1 in a hundred of one key's demand.
func BenchmarkLeasedFleet(b *testing.B) {
	const span, callersEach = 10 * time.Second, 4
	for _, demand := range []float64{0.95, 1.2, 3} {
		b.Run(fmt.Sprintf("demand=%vx", demand), func(b *testing.B) {
			server := testenv.StartRedis(b)
			var nodes []*weir.Limiter
			for range 4 {
				nodes = append(nodes, newLimiter(b, hotPolicy, weir.Config{Store: server.URL()}))
			}
			time.Sleep(2 * time.Second) // they count each other
			var offered, admitted atomic.Int64
			var running sync.WaitGroup
			calls, start := scriptCalls(b, server), time.Now()
			for i, share := range []float64{0.7, 0.2, 0.09, 0.01} {
				for range callersEach {
					running.Go(func() {
						pace(start, span, demand*hotRate*share/callersEach, func(int) {
							d, err := nodes[i].Allow(b.Context(), weir.Request{Attrs: weir.Attrs{"user", "hot"}})
							offered.Add(1)
							if err != nil || d.Degraded {
								b.Errorf("got %+v, %v", d, err)
							} else if d.Allowed {
								admitted.Add(1)
							}
						})
					})
				}
			}
			excess := max(followBucket(start, span, hotRate, &admitted)-hotRate, 0)
			running.Wait()
			if excess > maxError {
				b.Errorf("%.0f were admitted beyond the exact answer", excess)
			}
			got := float64(admitted.Load())
			exact := min(float64(offered.Load()), hotRate*(1+span.Seconds()))
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(100*(scriptCalls(b, server)-calls)/got, "calls/100-admitted")
			b.ReportMetric(excess, "most-over")
			b.ReportMetric(100*max(exact-got, 0)/exact, "%-denied-wrongly")
		})
	}
}

// BenchmarkLeasedSpeed counts decisions, most of which are denials at 100k/s. At the higher rate none is.
func BenchmarkLeasedSpeed(b *testing.B) {
	for _, rate := range []int{hotRate, 1_000_000_000} {
		b.Run(fmt.Sprint("rate=", rate), func(b *testing.B) {
			server, ctx := testenv.StartRedis(b), b.Context()
			var nodes []*weir.Limiter
			for range 4 {
				nodes = append(nodes, newLimiter(b, fmt.Sprintf("limits: [{name: hot, per: user, rate: %d/s, accuracy: leased}]", rate), weir.Config{Store: server.URL()}))
			}
			time.Sleep(2 * time.Second)
			client := goredis.NewClient(&goredis.Options{Addr: server.Address})
			defer client.Close()
			peer := redis_rate.NewLimiter(client)
			results := race(b, callers, func(caller, _ int) bool {
				d, err := nodes[caller%4].Allow(ctx, weir.Request{Attrs: weir.Attrs{"user", "hot"}})
				return err == nil && !d.Degraded && (d.Allowed || rate == hotRate)
			}, func(int, int) bool {
				_, err := peer.Allow(ctx, "hot", redis_rate.PerSecond(rate))
				return err == nil
			})
			b.ReportMetric(median(results[0].rates), "weir/s")
			b.ReportMetric(median(results[1].rates), "peer/s")
			b.ReportMetric(results[0].over(results[1]), "times-faster")
		})
	}
}
