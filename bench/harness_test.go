// Package bench measures Weir beside its peers. Each benchmark times itself, so
// run them with `make bench`, which passes -benchtime 1x.
package bench

import (
	"cmp"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir"
)

const (
	rounds    = 7
	roundTime = 500 * time.Millisecond
	manyKeys  = 100_000
	year      = 365 * 24 * time.Hour
)

// contender admits the request with that number, or says that it did not.
type contender func(caller, n int) bool

// result is a contender's decisions a second in each round, and its total.
type result struct {
	rates []float64
	total int64
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// over is the median of each round's ratio, which drift in the machine upsets least.
func (r result) over(other result) float64 {
	ratios := make([]float64, len(r.rates))
	for i := range ratios {
		ratios[i] = r.rates[i] / other.rates[i]
	}
	return median(ratios)
}

// race gives the contenders rounds in turn, after one each to warm up. It fails
// unless every request is admitted.
func race(b *testing.B, callers int, contenders ...contender) []result {
	b.Helper()
	results := make([]result, len(contenders))
	for round := range rounds + 1 {
		for i, decide := range contenders {
			runtime.GC()
			count, took := load(b, callers, int(results[i].total), decide)
			results[i].total += count
			if round > 0 {
				results[i].rates = append(results[i].rates, float64(count)/took.Seconds())
			}
		}
	}
	b.ReportMetric(0, "ns/op")
	return results
}

func load(b *testing.B, callers, first int, decide contender) (int64, time.Duration) {
	var stop atomic.Bool
	var count, refused atomic.Int64
	var running sync.WaitGroup
	start := time.Now()
	for caller := range callers {
		running.Go(func() {
			n := 0
			for ; !stop.Load(); n++ {
				if !decide(caller, first+n*callers+caller) {
					refused.Add(1)
				}
			}
			count.Add(int64(n))
		})
	}
	time.Sleep(roundTime)
	stop.Store(true)
	running.Wait()
	if refused.Load() > 0 {
		b.Fatalf("%d of %d requests were not admitted", refused.Load(), count.Load())
	}
	return count.Load(), time.Since(start)
}

// keySet is user names, and a yearly allowance for each that no run uses up.
type keySet struct {
	names     []string
	allowance int
	// asked is the names of a million requests, end to end. Reading them in turn
	// keeps the harness's own cache misses out of the figures.
	asked string
}

const (
	nameSize   = len("user0000000")
	askedCount = 1 << 20
)

func newKeySet(size int) keySet {
	keys := keySet{names: make([]string, size), allowance: max(1_000_000_000/size, 10_000)}
	for i := range keys.names {
		keys.names[i] = fmt.Sprintf("user%07d", i)
	}
	return keys.inOrder(func(n int) int { return n % size })
}

func (k keySet) inOrder(pick func(n int) int) keySet {
	var asked strings.Builder
	for n := range askedCount {
		asked.WriteString(k.names[pick(n)])
	}
	k.asked = asked.String()
	return k
}

func (k keySet) shuffled() keySet {
	random := rand.New(rand.NewPCG(1, 2))
	return k.inOrder(func(int) int { return random.IntN(len(k.names)) })
}

func (k keySet) at(n int) string { return k.asked[n%askedCount*nameSize:][:nameSize] }

// policy has one token bucket for each user, with a condition, so that requests need matching.
func (k keySet) policy() string {
	return fmt.Sprintf("limits: [{name: api, except: {plan: free}, per: user, rate: %d/365day, algorithm: token_bucket}]", k.allowance)
}

func newLimiter(b *testing.B, policy string, config weir.Config) *weir.Limiter {
	b.Helper()
	var err error
	config.Policy, err = weir.ParsePolicy([]byte(policy))
	if err != nil {
		b.Fatal(err)
	}
	config.StoreTimeout, config.Logger = cmp.Or(config.StoreTimeout, time.Second), slog.New(slog.DiscardHandler)
	limiter, err := weir.New(config)
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { _ = limiter.Close() })
	return limiter
}

func (k keySet) asking(b *testing.B, limiter *weir.Limiter) contender {
	ctx := b.Context()
	return func(_, n int) bool {
		d, err := limiter.Allow(ctx, weir.Request{Attrs: weir.Attrs{"user", k.at(n)}})
		return err == nil && d.Allowed && !d.Degraded
	}
}

// audit checks that the store was charged for every admission.
func (k keySet) audit(b *testing.B, limiter *weir.Limiter, total int64, since time.Time) {
	b.Helper()
	used := k.used(b, limiter)
	wantCounted(b, total, used, k.refilled(since))
}

// used is the sum of all the keys' counters.
func (k keySet) used(b *testing.B, limiter *weir.Limiter) int64 {
	b.Helper()
	var used atomic.Int64
	var running sync.WaitGroup
	for caller := range callers {
		running.Go(func() {
			for n := caller; n < len(k.names); n += callers {
				d, err := limiter.Allow(b.Context(), weir.Request{Attrs: weir.Attrs{"user", k.names[n]}, Peek: true})
				if err != nil || d.Degraded {
					b.Errorf("got %+v, %v", d, err)
					return
				}
				used.Add(int64(k.allowance) - int64(d.Remaining))
			}
		})
	}
	running.Wait()
	return used.Load()
}

func (k keySet) refilled(since time.Time) int64 {
	return int64(float64(k.allowance)*time.Since(since).Seconds()/year.Seconds()) * int64(len(k.names))
}

func wantCounted(b *testing.B, admitted, used, refilled int64) {
	b.Helper()
	if used > admitted || used < admitted-refilled {
		b.Fatalf("%d were admitted, and the store counts %d, of which %d may have refilled", admitted, used, refilled)
	}
}

// scatter visits each of that many items in turn, and no two neighbours together.
func scatter(n, items int) int { return n * 7919 % items }
