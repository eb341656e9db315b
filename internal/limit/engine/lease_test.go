package engine

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/testenv"
)

const leased = "{name: a, rate: 10k/s, accuracy: leased}"

// skewed gives the engines 70, 20, 9 and 1 in a hundred.
func skewed(f fleet, random *rand.Rand) *Engine {
	dice := random.IntN(100)
	return f.engines[min(dice/70, 1)+min(dice/90, 1)+min(dice/99, 1)]
}

func TestLeasesStayWithinMaxError(t *testing.T) {
	const rate, slack, tick = 10_000, 500, 5 * time.Millisecond
	for seed := range uint64(3) {
		inFleet(t, leased, 0, func(f fleet) {
			random := rand.New(rand.NewPCG(seed, 1))
			// level is that of an exact bucket that was charged for each admission.
			var level, peak float64
			for range 16 {
				each := []int{0, 1, 20, 49, 200, 3000}[random.IntN(6)]
				for range min(2000/(each+1)+10, 100) {
					for range each {
						if f.ask(skewed(f, random), with()).Allowed {
							level++
						}
					}
					peak = max(peak, level)
					time.Sleep(tick)
					level = max(level-rate*tick.Seconds(), 0)
				}
			}
			within(f, "the most in use", int(peak), rate-slack, rate+slack)
		})
	}
}

func TestLeasesSpareTheStoreAndDenyFew(t *testing.T) {
	for offered, want := range map[int]int{9000: 27_000, 30_000: 40_000} {
		inFleet(t, leased, 0, func(f fleet) {
			random, admitted := rand.New(rand.NewPCG(1, 1)), 0
			for n := range 3 * offered {
				if f.ask(skewed(f, random), with()).Allowed {
					admitted++
				}
				if n%(offered/1000) == 0 {
					time.Sleep(time.Millisecond)
				}
			}
			within(f, "admitted", admitted, want*98/100, want)
			within(f, "store calls", int(f.store.calls.Load()), 1, admitted/25)
			hot := f.engines[0].Status().Keys[0]
			testenv.Equal(f, "reported", fmt.Sprint(hot.Key, hot.MaxError, hot.Leased <= 125), fmt.Sprint("(all)", 500, true))
		})
	}
}

func TestUnusedTokensGoBack(t *testing.T) {
	inFleet(t, "{name: a, per: k, rate: 10k/day, algorithm: token_bucket, accuracy: leased}", 0, func(f fleet) {
		f.offer(400, 100*time.Millisecond, with("k", "busy"))
		if f.left(with("k", "busy")) == "9600" {
			f.Error("nothing is leased")
		}
		time.Sleep(time.Second)
		testenv.Equal(f, "left", f.left(with("k", "busy")), "9600")
		for n := range 20 {
			f.offer(1, time.Second/4, with("k", "quiet"))
			testenv.Equal(f, "left of a quiet key", f.left(with("k", "quiet")), fmt.Sprint(9999-n))
		}
	})
}

func TestLeaseIsNotSpentByADeniedRequest(t *testing.T) {
	inFleet(t, "{name: a, rate: 10k/day, algorithm: token_bucket, accuracy: leased}, {name: b, match: {k: v}, rate: 100/day}", 0, func(f fleet) {
		testenv.Equal(f, "admitted", f.offer(2000, time.Second, with("k", "v")), 100)
		time.Sleep(time.Second)
		testenv.Equal(f, "left", f.left(with()), "9900")
	})
}

func TestRememberedDenialHidesNoRefund(t *testing.T) {
	for _, accuracy := range []string{"exact", "leased, max_error: 100%"} {
		inFleet(t, "{name: a, rate: 10/day, algorithm: token_bucket, accuracy: "+accuracy+"}", 0, func(f fleet) {
			d := f.ask(f.engines[0], decision.Request{Costs: cost("requests", 10), Ticket: decision.TicketAlways})
			a := f.engines[0]
			f.engines = f.engines[1:2]
			testenv.Equal(f, "once it is used up", f.offer(100, 100*time.Millisecond, with()), 0)
			_, err := a.Finish(f.Context(), d.Ticket, decision.Usage{Used: cost("requests", 5)})
			testenv.Equal(f, "error", err, nil)
			testenv.Equal(f, accuracy, f.offer(1000, time.Second, with()), 5)
		})
	}
}

func TestLeasedKeyFallsBackInAnOutage(t *testing.T) {
	inFleet(t, "{name: a, rate: 10k/s, accuracy: leased, on_store_failure: closed}", 0, func(f fleet) {
		f.offer(2000, time.Second/4, with())
		f.store.fail(errRefused)
		within(f, "admitted", f.offer(4000, time.Second/2, with()), 1, 500)
		testenv.Equal(f, "reason", f.ask(f.engine(), with()).Reason, decision.StoreUnavailable)
	})
}

func TestBatchOfLeasedKeysWaitsOnce(t *testing.T) {
	inFleet(t, "{name: a, per: k, rate: 10k/s, accuracy: leased}", 0, func(f fleet) {
		var calls []*Call
		for n := range 100 {
			calls = append(calls, &Call{Request: with("k", fmt.Sprint(n/20))})
		}
		f.store.silent.Store(true)
		start := time.Now()
		_, err := f.engine().DecideEach(f.Context(), calls)
		testenv.Equal(f, "outcome", fmt.Sprint(err, calls[99].Decision.Degraded, time.Since(start)), "<nil> true 100ms")
	})
}
