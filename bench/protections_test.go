package bench

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/maypok86/otter/v2"
	"github.com/sony/gobreaker/v2"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/cache"
)

func nanoseconds(r result) float64 { return 1e9 / median(r.rates) }

// BenchmarkBreaker makes calls that succeed, through breakers that count over a sliding window.
func BenchmarkBreaker(b *testing.B) {
	for name, options := range map[string]breaker.Options{"errors": {}, "slow-calls-too": {ErrorRatio: 0.5, SlowRatio: 0.5, SlowAfter: time.Minute}} {
		for _, callers := range []int{1, 2} {
			b.Run(fmt.Sprint(name, "/callers=", callers), func(b *testing.B) {
				ours, err := breaker.New(options)
				if err != nil {
					b.Fatal(err)
				}
				ctx, theirs := b.Context(), gobreaker.NewCircuitBreaker[struct{}](gobreaker.Settings{Interval: 10 * time.Second, BucketPeriod: time.Second})
				call := func(int, int) bool { return ours.Do(ctx, func(context.Context) error { return nil }) == nil }
				results := race(b, callers, call, func(int, int) bool {
					_, err := theirs.Execute(func() (struct{}, error) { return struct{}{}, nil })
					return err == nil
				})
				b.ReportMetric(nanoseconds(results[0]), "weir-ns")
				b.ReportMetric(nanoseconds(results[1]), "gobreaker-ns")
				b.ReportMetric(results[0].over(results[1]), "x-gobreaker")
				b.ReportMetric(testing.AllocsPerRun(1000, func() { call(0, 0) }), "weir-allocs")
			})
		}
	}
}

// BenchmarkCacheHit gives Weir's time over that of otter, as it is with a TTL and with none.
func BenchmarkCacheHit(b *testing.B) {
	for _, size := range []int{1000, manyKeys} {
		b.Run(fmt.Sprint("keys=", size), func(b *testing.B) {
			ctx, keys, loads := b.Context(), newKeySet(size).shuffled(), 0
			ours, err := cache.New(cache.Options[string]{TTL: time.Hour, Load: func(_ context.Context, key string) (string, error) { loads++; return key, nil }})
			if err != nil {
				b.Fatal(err)
			}
			defer ours.Close()
			contenders := []contender{func(_, n int) bool {
				value, _ := ours.Get(ctx, keys.at(n))
				return value != ""
			}}
			for _, key := range keys.names {
				_, _ = ours.Get(ctx, key)
			}
			for _, expiry := range []otter.ExpiryCalculator[string, string]{otter.ExpiryWriting[string, string](time.Hour), nil} {
				bare := otter.Must(&otter.Options[string, string]{MaximumSize: 2 * size, ExpiryCalculator: expiry})
				defer bare.StopAllGoroutines()
				for _, key := range keys.names {
					bare.Set(key, key)
				}
				contenders = append(contenders, func(_, n int) bool {
					value, _ := bare.GetIfPresent(keys.at(n))
					return value != ""
				})
			}
			results := race(b, 1, contenders...)
			if loads != size {
				b.Fatalf("%d reads were not hits", loads-size)
			}
			b.ReportMetric(nanoseconds(results[0]), "weir-ns")
			b.ReportMetric(nanoseconds(results[1]), "otter-ns")
			b.ReportMetric(results[1].over(results[0]), "x-time-of-otter")
			b.ReportMetric(nanoseconds(results[2]), "otter-no-ttl-ns")
			b.ReportMetric(results[2].over(results[0]), "x-time-of-otter-no-ttl")
			b.ReportMetric(testing.AllocsPerRun(1000, func() { contenders[0](0, 0) }), "weir-allocs")
		})
	}
}
