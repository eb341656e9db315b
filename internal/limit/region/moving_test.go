package region

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
)

var regionNames = []string{"eu", "us", "ap"}

// world is regions that trade by themselves, on a simulated clock and network. It fails the
// test if all of them together pass the limit.
type world struct {
	*testing.T
	policy *policy.Policy
	// nodes and locals are by region.
	nodes  [][]*Store
	locals []*losableStore
	// delay is that of a message in one direction, and loss the share of them that is lost.
	delay time.Duration
	loss  float64
	// Calls and requests go to the nodes of a region in turn.
	turn     atomic.Int64
	requests [3]int
	// exact is the whole limit, and is told of every admission.
	exact algorithm.Counter
}

// losableStore is a region's store, which a test can replace with an empty one.
type losableStore struct{ atomic.Pointer[memory.Store] }

func (l *losableStore) Apply(ctx context.Context, step *store.Step) error {
	return l.Load().Apply(ctx, step)
}

func (l *losableStore) ApplyEach(ctx context.Context, steps []*store.Step) {
	l.Load().ApplyEach(ctx, steps)
}

func (l *losableStore) Close() error { return nil }

func (l *losableStore) lose(t *testing.T) {
	empty, _ := memory.Open(memory.Options{})
	t.Cleanup(func() { empty.Close() })
	l.Store(empty)
}

func limitWithShares(t *testing.T, quota, shares string) *policy.Policy {
	p, err := policy.Parse([]byte("limits: [{name: a, " + quota + ", regions: {mode: split, shares: {" + shares + "}}}]"))
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func (w *world) start(nodesInRegion int) *world {
	count := len(w.policy.Limits[0].Sharing.Split)
	w.nodes = make([][]*Store, count)
	for i := range count {
		w.locals = append(w.locals, &losableStore{})
		w.locals[i].lose(w.T)
		for range nodesInRegion {
			w.nodes[i] = append(w.nodes[i], w.newNode(i))
		}
	}
	for _, nodes := range w.nodes {
		for _, node := range nodes {
			w.trade(node)
		}
	}
	// The tests' seconds are those of a fixed window.
	time.Sleep(time.Until(time.Now().Truncate(time.Second).Add(time.Second)))
	return w
}

func (w *world) newNode(region int) *Store {
	events := event.NewSink(func(event.Event) {})
	w.Cleanup(events.Close)
	node := New(w.locals[region], time.Second, Options{Name: regionNames[region], Token: "secret"}, events)
	for _, name := range regionNames[:len(w.nodes)] {
		if name != node.name {
			p := newPeer(name, Options{Name: node.name, Token: "secret", Timeout: DefaultTimeout, Peers: map[string][]string{name: {"simulated://" + name}}}, events)
			p.transport.RegisterProtocol("simulated", w)
			node.peers = append(node.peers, p)
		}
	}
	node.SetPolicy(w.policy, nil, nil)
	w.Cleanup(func() { node.Close() })
	return node
}

func (w *world) trade(node *Store) {
	for _, p := range node.peers {
		// No two trades, and no trade and request, fall on the same instant, so each run is the same.
		time.Sleep(37*time.Millisecond + 13*time.Microsecond)
		node.running.Go(func() { node.trade(w.Context(), p) })
	}
}

// RoundTrip carries a call to each node of a region in turn.
func (w *world) RoundTrip(r *http.Request) (*http.Response, error) {
	answer := httptest.NewRecorder()
	time.Sleep(w.delay)
	if rand.Float64() < w.loss {
		return nil, errors.New("the call was lost")
	}
	for i, nodes := range w.nodes {
		if regionNames[i] == r.URL.Host {
			nodes[int(w.turn.Add(1))%len(nodes)].ServeHTTP(answer, r)
		}
	}
	time.Sleep(w.delay)
	if rand.Float64() < w.loss {
		return nil, errors.New("the answer was lost")
	}
	return answer.Result(), nil
}

func (w *world) admits(region int, cost int64) bool {
	w.Helper()
	limit := w.policy.Limits[0]
	rule := &limit.Quota.Rule
	step := &store.Step{Charges: []store.Charge{{Table: limit.Table, Rule: rule, Cost: cost}}}
	nodes := w.nodes[region]
	w.requests[region]++
	if err := nodes[w.requests[region]%len(nodes)].Apply(w.Context(), step); err != nil {
		w.Fatal(err)
	}
	if !step.Admitted() {
		return false
	}
	rule.Advance(&w.exact, step.Now)
	if wait := rule.Wait(&w.exact, step.Now, cost); wait != 0 {
		w.Fatalf("the regions passed the limit: an admission in %s came %d µs early", regionNames[region], wait)
	}
	rule.Take(&w.exact, step.Now, cost, 0)
	return true
}

const tick = 10 * time.Millisecond

// offer sends each region its rate, and returns each one's admissions in each tick.
func (w *world) offer(span time.Duration, rates ...int) (admitted [][3]int) {
	w.Helper()
	const ticksInSecond = int(time.Second / tick)
	admitted = make([][3]int, span/tick)
	for n := range admitted {
		for region, rate := range rates {
			for range (n+1)*rate/ticksInSecond - n*rate/ticksInSecond {
				if w.admits(region, 1) {
					admitted[n][region]++
				}
			}
		}
		time.Sleep(tick)
	}
	return admitted
}

// fewest is the least that those regions admitted in a span, of those that start at each stride.
func fewest(admitted [][3]int, span, stride time.Duration, regions ...int) int {
	least := 1 << 30
	for from := 0; from+int(span/tick) <= len(admitted); from += int(stride / tick) {
		sum := 0
		for _, counts := range admitted[from:][:span/tick] {
			for _, region := range regions {
				sum += counts[region]
			}
		}
		least = min(least, sum)
	}
	return least
}

const (
	halves = "eu: 50%, us: 50%"
	thirds = "eu: 34%, us: 33%, ap: 33%"
)

func TestMostOfTheLimitPassesWhileDemandMoves(t *testing.T) {
	for _, quota := range []string{"rate: 100/s", "rate: 6000/min, burst: 300", "rate: 100/s, algorithm: fixed_window"} {
		for _, c := range []struct {
			name, shares string
			phases       [][]int
		}{
			{"a second region joins", halves, [][]int{{300, 0}, {300, 300}}},
			{"demand moves and comes back", halves, [][]int{{300, 0}, {300, 300}, {0, 300}, {300, 0}, {20, 300}}},
			{"three regions", thirds, [][]int{{300, 0, 0}, {300, 300, 300}, {300, 0, 0}, {300, 300, 0}, {5, 300, 0}, {0, 0, 300}}},
		} {
			for _, nodes := range []int{1, 3} {
				t.Run(fmt.Sprint(quota, "/", c.name, "/", nodes, " nodes"), func(t *testing.T) {
					synctest.Test(t, func(t *testing.T) {
						w := (&world{T: t, policy: limitWithShares(t, quota, c.shares), delay: 10 * time.Millisecond}).start(nodes)
						w.offer(6*time.Second, c.phases[0]...)
						for i, rates := range c.phases[1:] {
							w.wantMostOfTheLimit(c.phases[i], rates)
						}
					})
				})
			}
		}
	}
}

func TestRecallKeepsTheRateOverASlowNetworkAndWithASmallBurst(t *testing.T) {
	for _, quota := range []string{"rate: 100/s", "rate: 100/s, burst: 20"} {
		synctest.Test(t, func(t *testing.T) {
			w := (&world{T: t, policy: limitWithShares(t, quota, halves), delay: 50 * time.Millisecond}).start(3)
			w.offer(6*time.Second, 300, 0)
			w.wantMostOfTheLimit([]int{300, 0}, []int{300, 300})
		})
	}
}

func (w *world) wantMostOfTheLimit(before, rates []int) {
	w.Helper()
	admitted := w.offer(6*time.Second, rates...)
	rule := &w.policy.Limits[0].Quota.Rule
	stride := time.Second
	if rule.Kind == algorithm.TokenBucket {
		stride = tick
	}
	if got := fewest(admitted, time.Second, stride, 0, 1, 2); got < 80 {
		w.Errorf("from %v to %v: only %d passed in a second", before, rates, got)
	}
	for region, rate := range rates {
		if rate < 100 {
			continue
		}
		if got := fewest(admitted[time.Second/tick:], time.Second, stride, region); got < 25 {
			w.Errorf("from %v to %v: %s admitted only %d in a second", before, rates, regionNames[region], got)
		}
		if before[region] >= 100 && rule.Kind == algorithm.TokenBucket && fewest(admitted, time.Second/4, tick, region) == 0 {
			w.Errorf("from %v to %v: %s admitted nothing for a quarter of a second", before, rates, regionNames[region])
		}
	}
}

func TestSplitHoldsWhileMessagesAreLostAndDemandJumps(t *testing.T) {
	for _, quota := range []string{"rate: 100/s", "rate: 100/s, burst: 7", "rate: 1000/min", "rate: 100/s, algorithm: fixed_window"} {
		t.Run(quota, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w := (&world{T: t, policy: limitWithShares(t, quota, thirds), delay: 40 * time.Millisecond, loss: 0.1}).start(2)
				random := rand.New(rand.NewPCG(1, 2))
				rate := func() int { return []int{0, 0, 20, 400}[random.IntN(4)] }
				for range 30 {
					w.offer(time.Duration(20+random.IntN(250))*tick, rate(), rate(), rate())
				}
			})
		})
	}
}

func TestRegionWithBurstsKeepsItsShareBesideAFlood(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := (&world{T: t, policy: limitWithShares(t, "rate: 100/s", halves)}).start(1)
		for second := range 10 {
			got := w.offer(tick, 8000, 300)[0][0]
			w.offer(time.Second-tick, 0, 300)
			if got < 35 {
				t.Errorf("burst %d admitted %d", second, got)
			}
		}
	})
}

func TestIdleRegionsLendAllThatACostNeeds(t *testing.T) {
	for _, quota := range []string{"rate: 1000/min", "rate: 1000/min, algorithm: fixed_window", "rate: 1000/day"} {
		synctest.Test(t, func(t *testing.T) {
			w := (&world{T: t, policy: limitWithShares(t, quota, thirds)}).start(1)
			w.admits(0, 1000)
			time.Sleep(loanWait * time.Microsecond)
			if !w.admits(0, 1000) {
				t.Errorf("%s: a cost of the whole limit was denied after its Retry-After", quota)
			}
		})
	}
}

func total(admitted [][3]int) int {
	return fewest(admitted, time.Duration(len(admitted))*tick, tick, 0, 1, 2)
}

func TestOneRegionCanSpendAWholeBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := (&world{T: t, policy: limitWithShares(t, "rate: 1000/day", thirds)}).start(1)
		if got := total(w.offer(20*time.Second, 100)); got != 1000 {
			t.Errorf("%d passed", got)
		}
	})
}

func TestLoanIsRelearntAfterAStoreIsLost(t *testing.T) {
	const borrower, lender = 0, 1
	for _, lost := range []int{borrower, lender} {
		t.Run(regionNames[lost], func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w := (&world{T: t, policy: limitWithShares(t, "rate: 1000/day", halves)}).start(1)
				spent := total(w.offer(9*time.Second, 100))
				time.Sleep(time.Minute)
				w.locals[lost].lose(t)
				if lost == borrower {
					// The engine restores a budget's counter, and not the ledger beside it.
					limit := w.policy.Limits[0]
					restore := store.Charge{Table: limit.Table, Rule: &limit.Quota.Rule, Mode: store.Force, Cost: int64(spent)}
					w.locals[lost].ApplyEach(t.Context(), []*store.Step{{Charges: []store.Charge{restore}}})
				}
				rates := []int{0, 0}
				rates[lost] = 10
				spent += total(w.offer(2*time.Second, rates...))
				spent += total(w.offer(10*time.Second, 0, 100))
				if spent != 1000 {
					t.Errorf("%d passed", spent)
				}
			})
		})
	}
}
