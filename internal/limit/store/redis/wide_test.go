package redis

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/testenv"
)

// stepsIn returns, for each lane, a step that takes 1 from a bucket of 1000, which hardly refills.
func stepsIn(lanes ...int) (steps []*store.Step) {
	for _, lane := range lanes {
		steps = append(steps, step(algorithm.TokenBucket, 1000, 10_000*time.Hour, keyIn(lane, 0)))
	}
	return steps
}

func allLanes() (lanes []int) {
	for lane := range shardCount {
		lanes = append(lanes, lane)
	}
	return lanes
}

// wantLeft applies the steps together, and checks what their first charges leave.
func wantLeft(t *testing.T, s *Store, want int64, steps []*store.Step) {
	t.Helper()
	s.ApplyEach(t.Context(), steps)
	for i, step := range steps {
		if got := step.Charges[0].Outcome.Remaining; step.Err != nil || got != want {
			t.Fatalf("step %d left %d, want %d; its error is %v", i, got, want, step.Err)
		}
	}
}

func TestRoutesOfACluster(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartCluster(t, false)
	first := cluster.Primaries[0]
	openSpied := func(t *testing.T, timeout time.Duration) (*Store, *spy) {
		s := open(t, Options{URL: cluster.URL, Namespace: strings.ReplaceAll(t.Name(), "/", "."), Timeout: timeout})
		testenv.Eventually(t, "a client", func() bool { return s.connection.current.Load() != nil })
		seen := spyOn(s)
		s.updateRoutes(t.Context())
		awaitWide(t, s)
		forbidDirect(t, s)
		return s, seen
	}

	t.Run("OneCallForEachPrimary", func(t *testing.T) {
		s, seen := openSpied(t, 0)
		wantLeft(t, s, 999, stepsIn(allLanes()...))
		testenv.Prints(t, "3 3", seen.calls.Load(), seen.wide.Load())
		routes := map[store.Route]bool{}
		for _, step := range stepsIn(allLanes()...) {
			routes[s.RouteOf(step)] = true
		}
		testenv.Equal(t, "routes", len(routes), 3)
	})

	t.Run("StepsThatMayWaitAreKeptApart", func(t *testing.T) {
		s, _ := openSpied(t, 0)
		budget, ordinary := step(algorithm.FixedWindow, 1000, 48*time.Hour, keyIn(0, 0)), stepsIn(0, 1)
		admits(t, s, budget)
		testenv.Eventually(t, "a route for the budget", func() bool { return s.RouteOf(budget) != store.Alone })
		testenv.Equal(t, "a budget shares an ordinary step's route", s.RouteOf(budget) == s.RouteOf(ordinary[0]), false)

		stopBackground(s)
		halfMoved := first.Try(t, "EVAL", "return redis.error_reply('TRYAGAIN half moved')", "0").Error()
		testenv.Eventually(t, "a migrating lane to go alone", func() bool {
			b := &batch{done: make(chan struct{}), lanes: 1 << 1}
			b.results[1].err = halfMoved
			s.routes[0].conclude(b)
			return s.RouteOf(ordinary[0]) == 0 && s.RouteOf(ordinary[1]) == store.Alone
		})
		s.updateRoutes(t.Context())
		testenv.Equal(t, "the lane's route afterwards", s.RouteOf(ordinary[1]), 0)
	})

	t.Run("AnAbandonedRouteClosesItsConnection", func(t *testing.T) {
		s := open(t, Options{URL: cluster.URL})
		testenv.Eventually(t, "a client", func() bool { return s.connection.current.Load() != nil })
		d := testenv.Must[*direct](t)(s.connection.dialDirect(t.Context(), first.Address))
		s.routes[1].line.conn.Store(d)
		testenv.Eventually(t, "the connection to be closed", func() bool { return !d.isOpen() })
	})

	t.Run("LogsAndBudgetsDeclareTheirKeys", func(t *testing.T) {
		s, seen := openSpied(t, 0)
		budget := func() *store.Step { return step(algorithm.SlidingWindow, 1000, 48*time.Hour, keyIn(3, 0)) }
		admits(t, s, budget())
		seen.calls.Store(0)
		steps := append(stepsIn(0, 1), step(algorithm.SlidingLog, 1000, time.Hour, keyIn(2, 0)), budget())
		steps[3].Charges[0].Cost = 0
		wantLeft(t, s, 999, steps)
		testenv.Prints(t, "3 1", seen.calls.Load(), seen.wide.Load())
	})

	t.Run("AStepWithNoKeySharesAPipeline", func(t *testing.T) {
		s, _ := openSpied(t, 0)
		steps := []*store.Step{{}, step(algorithm.SlidingLog, 9, time.Hour, keyIn(1, 0)), step(algorithm.SlidingLog, 9, time.Hour, keyIn(2, 0))}
		s.ApplyEach(t.Context(), steps)
		testenv.Prints(t, "<nil> <nil> <nil>", steps[0].Err, steps[1].Err, steps[2].Err)
	})

	t.Run("ALaneThatGoesDownFailsNoOtherLane", func(t *testing.T) {
		s, _ := openSpied(t, 0)
		stopBackground(s)
		wantLeft(t, s, 999, stepsIn(0, 1))
		first.Do(t, "CLIENT", "PAUSE", "60000", "WRITE")
		steps, done := stepsIn(0, 1), make(chan struct{})
		go func() {
			defer close(done)
			s.ApplyEach(t.Context(), steps)
		}()
		awaitInFlight(t, s.lanes[0].route.Load(), func(b *batch) bool { return b.lanes.has(0) && b.lanes.has(1) })
		time.Sleep(20 * time.Millisecond) // The sender is about to make the call.
		s.lanes[0].markDown(errors.New("its slot is stuck"))
		first.Do(t, "CLIENT", "UNPAUSE")
		<-done
		testenv.Prints(t, "<nil> 998", steps[1].Err, steps[1].Charges[0].Outcome.Remaining)
	})

	t.Run("ALaneThatGoesDownFreesItsSenders", func(t *testing.T) {
		s, _ := openSpied(t, 200*time.Millisecond)
		calls := s.lanes[1].route.Load().calls.Load()
		s.lanes[1].markDown(errTimeout)
		testenv.Eventually(t, "the calls to be cancelled", func() bool { return calls.Err() != nil })
	})

	t.Run("ARouteQueuesForAllItsLanes", func(t *testing.T) {
		s, _ := openSpied(t, 0)
		room := 0
		for _, l := range s.lanes {
			if r := l.route.Load(); r.number == l.number {
				r.mu.Lock()
				room += r.maxWaiting
				r.mu.Unlock()
			}
		}
		testenv.Equal(t, "batches that may wait", room, maxQueued)
	})

	// The client replaces a connection, and soon closes it, if redirections lead back to it. They do
	// so when two servers disagree about a slot, as at the end of a migration.
	t.Run("WideCallsFollowAReplacedConnection", func(t *testing.T) {
		s, _ := openSpied(t, 0)
		idOf := func(client rueidis.Client) int64 {
			id, _ := client.Do(t.Context(), client.B().ClientId().Build()).AsInt64()
			return id
		}
		client := *s.connection.current.Load()
		old := idOf(client.Nodes()[first.Address])
		slot := fmt.Sprint(slotOf("b"))
		first.Do(t, "CLUSTER", "SETSLOT", slot, "MIGRATING", cluster.Primaries[1].ID(t))
		client.Do(t.Context(), client.B().Get().Key("{b}").Build())
		first.Do(t, "CLUSTER", "SETSLOT", slot, "STABLE")
		replacement := idOf(client.Nodes()[first.Address])
		testenv.Equal(t, "the connection was replaced", replacement != old, true)
		testenv.Eventually(t, "wide calls to use the new connection", func() bool {
			p := s.routes[0].primary.Load()
			return p != nil && idOf(p.client) == replacement
		})
	})

	t.Run("TheDocumentedACLRulesSuffice", func(t *testing.T) {
		s := openAsUser(t, cluster, "+asking +cluster|slots +cluster|shards")
		seen := spyOn(s)
		s.updateRoutes(t.Context())
		awaitWide(t, s)
		awaitDirect(t, s, seen, func() []*store.Step { return stepsIn(4, 5) })
		forbidDirect(t, s)
		seen.wide.Store(0)
		wantLeft(t, s, 999, stepsIn(0, 1, 30, 31))
		testenv.Equal(t, "wide calls", seen.wide.Load(), 2)
	})
}

// awaitInFlight blocks until the route has such a batch in flight.
func awaitInFlight(t *testing.T, r *route, isWanted func(*batch) bool) {
	t.Helper()
	testenv.Eventually(t, "a call", func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		return slices.ContainsFunc(r.inFlight, isWanted)
	})
}

// pretender presents a single server, which checks no key, as a Cluster of two primaries.
type pretender struct {
	rueidis.Client
	// port is the server's. The two primaries are two spellings of its host.
	port string
}

func (*pretender) Mode() rueidis.ClientMode { return rueidis.ClientModeCluster }

func (p *pretender) Nodes() map[string]rueidis.Client {
	return map[string]rueidis.Client{"127.0.0.1:" + p.port: p.Client, "localhost:" + p.port: p.Client}
}

func (p *pretender) Do(ctx context.Context, command rueidis.Completed) rueidis.RedisResult {
	if command.Commands()[0] == "CLUSTER" {
		const ranges = "return {{0, 8191, {'127.0.0.1', ARGV[1] + 0}}, {8192, 16383, {'localhost', ARGV[1] + 0}}}"
		command = p.B().Eval().Script(ranges).Numkeys(0).Arg(p.port).Build()
	}
	return p.Client.Do(ctx, command)
}

func TestNoWideCallsWithoutProofThatKeysAreChecked(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	s := open(t, Options{URL: "redis+cluster://" + server.Address})
	seen := spyOn(s)
	testenv.Eventually(t, "one route", func() bool { return s.lanes[31].route.Load() == s.routes[0] })
	wantLeft(t, s, 999, stepsIn(allLanes()...))
	testenv.Prints(t, "behind a proxy: 32 0", "behind a proxy:", seen.calls.Swap(0), seen.wide.Load())

	fake := &pretender{Client: *s.connection.current.Load(), port: strings.Split(server.Address, ":")[1]}
	stopBackground(s)
	s.connection.current.Store(new(rueidis.Client(fake)))
	testenv.Eventually(t, "two routes", func() bool {
		s.updateRoutes(t.Context())
		return s.lanes[31].route.Load() == s.routes[16]
	})
	wantLeft(t, s, 998, stepsIn(allLanes()...))
	testenv.Prints(t, "with slots: 32 0", "with slots:", seen.calls.Load(), seen.wide.Load())
}
