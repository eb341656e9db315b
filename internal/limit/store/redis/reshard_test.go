package redis

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/testenv"
)

// tally is what the callers know of one counter.
type tally struct {
	charge store.Charge
	lane   int
	// unknown counts the steps that failed, and may have been applied.
	admitted, unknown atomic.Int64
}

// load is two nodes that send random batches to a Cluster on a clock that stands still.
type load struct {
	t       *testing.T
	nodes   []*Store
	spies   []*spy
	tallies []*tally
	// answered and failed count the steps of each lane.
	answered, failed [shardCount]atomic.Int64
	lastErr          [shardCount]atomic.Pointer[error]
	// stop ends the callers, and blocks until they have returned.
	stop func()
}

// newLoad gives each lane several hashes, so that a slot can be half moved. Some limits are spent
// early, and would admit more if their counters were lost. Others count every step.
func newLoad(t *testing.T, url string) *load {
	l := &load{t: t}
	now := time.Now().UnixMicro()
	for range 2 {
		s := open(t, Options{URL: url, Clock: func() int64 { return now }})
		l.nodes = append(l.nodes, s)
		l.spies = append(l.spies, spyOn(s))
		s.updateRoutes(t.Context())
	}
	forbidDirect(t, l.nodes[0])
	for lane := range shardCount {
		steps := []*store.Step{
			step(algorithm.TokenBucket, 5, time.Hour, keyIn(lane, 0)),
			step(algorithm.TokenBucket, 1e6, time.Hour, keyIn(lane, 1)),
			step(algorithm.FixedWindow, 50, time.Hour, keyIn(lane, 0)),
			step(algorithm.FixedWindow, 1e6, time.Hour, keyIn(lane, 1)),
			step(algorithm.SlidingWindow, 1e6, time.Hour, keyIn(lane, 0)),
		}
		if lane%5 == 0 { // These cannot be part of a wide call.
			steps = append(steps,
				step(algorithm.FixedWindow, 1e6, 24*time.Hour, keyIn(lane, 2)),
				step(algorithm.SlidingLog, 40, time.Hour, keyIn(lane, 0)))
		}
		for _, next := range steps {
			l.tallies = append(l.tallies, &tally{charge: next.Charges[0], lane: lane})
		}
	}
	l.awaitWide()
	return l
}

func (l *load) awaitWide() {
	for _, s := range l.nodes {
		awaitWide(l.t, s)
	}
}

func (l *load) start() {
	var isStopped atomic.Bool
	var callers sync.WaitGroup
	for caller := range 4 {
		callers.Go(func() {
			random := rand.New(rand.NewPCG(uint64(caller), 7))
			for !isStopped.Load() {
				var chosen []*tally
				for range 1 + random.IntN(30) {
					chosen = append(chosen, pick(random, l.tallies...))
				}
				l.send(l.nodes[caller%2], chosen)
				time.Sleep(time.Duration(random.IntN(4000)) * time.Microsecond)
			}
		})
	}
	l.stop = func() {
		isStopped.Store(true)
		callers.Wait()
	}
	l.t.Cleanup(l.stop)
}

func (l *load) send(s *Store, chosen []*tally) {
	var steps []*store.Step
	for _, counter := range chosen {
		steps = append(steps, &store.Step{Charges: []store.Charge{counter.charge}})
	}
	s.ApplyEach(l.t.Context(), steps)
	for i, step := range steps {
		counter := chosen[i]
		if step.Err == nil {
			l.answered[counter.lane].Add(1)
			if step.Admitted() {
				counter.admitted.Add(1)
			}
			continue
		}
		l.failed[counter.lane].Add(1)
		l.lastErr[counter.lane].Store(&step.Err)
		if !errors.Is(step.Err, store.ErrNotApplied) {
			counter.unknown.Add(1)
		}
	}
}

// awaitAnswers blocks until every lane has had some more answers.
func (l *load) awaitAnswers() {
	var before [shardCount]int64
	for lane := range before {
		before[lane] = l.answered[lane].Load()
	}
	for lane := range before {
		testenv.Eventually(l.t, fmt.Sprint("answers in lane ", lane), func() bool { return l.answered[lane].Load() > before[lane]+20 })
	}
}

// check compares the tallies with Redis. Only the given lanes may have had failures.
func (l *load) check(disturbed ...int) {
	l.t.Helper()
	var answered, failed int64
	for lane := range shardCount {
		answered += l.answered[lane].Load()
		failed += l.failed[lane].Load()
		if err := l.lastErr[lane].Load(); err != nil && !slices.Contains(disturbed, lane) {
			l.t.Errorf("%d steps failed in lane %d, the last with: %v", l.failed[lane].Load(), lane, *err)
		}
	}
	for _, counter := range l.tallies {
		peek := &store.Step{Charges: []store.Charge{counter.charge}}
		peek.Charges[0].Mode = store.Peek
		testenv.Eventually(l.t, "an answer", func() bool { return l.nodes[0].Apply(l.t.Context(), peek) == nil })
		rule, admitted, unknown := counter.charge.Rule, counter.admitted.Load(), counter.unknown.Load()
		if used := rule.Limit - peek.Charges[0].Outcome.Remaining; used < admitted || used > admitted+unknown {
			l.t.Errorf("lane %d, %v of %d: %d are used after %d admissions and %d unknown outcomes", counter.lane, rule.Kind, rule.Limit, used, admitted, unknown)
		}
	}
	wide := l.spies[0].wide.Load()
	l.t.Logf("%d steps were answered and %d failed, and one node made %d wide calls", answered, failed, wide)
	testenv.Equal(l.t, "there were wide calls", wide > 0, true)
}

// wantKeysInTheirSlots checks that a server has filed each key under the key's own slot.
func wantKeysInTheirSlots(t *testing.T, server *testenv.Redis) {
	t.Helper()
	found := 0
	for lane, slot := range slots {
		keys, _ := server.Do(t, "CLUSTER", "GETKEYSINSLOT", fmt.Sprint(slot), "1000").AsStrSlice()
		for _, key := range keys {
			found++
			testenv.Equal(t, key+" is in its own slot", strings.Contains(key, "{"+tags[3*lane:][:3]+"}"), true)
		}
	}
	testenv.Equal(t, "the server has keys", found > 0, true)
}

func TestReshardingUnderLoadIsExact(t *testing.T) {
	t.Parallel()
	reshardUnderLoad(t, testenv.StartCluster(t, false), testenv.MoveSlot)
}

func TestAtomicReshardingUnderLoadIsExact(t *testing.T) {
	t.Parallel()
	// The delay slows the migration's snapshot, so that writes have to follow it.
	cluster := testenv.StartCluster(testenv.OnValkey(t), false, "--rdb-key-save-delay", "30000")
	reshardUnderLoad(t, cluster, testenv.MoveSlotAtomically)
}

func reshardUnderLoad(t *testing.T, cluster *testenv.Deployment, move func(testing.TB, string, *testenv.Redis, *testenv.Redis)) {
	l := newLoad(t, cluster.URL)
	l.start()
	for round := range 2 {
		l.awaitWide()
		l.awaitAnswers()
		// The lanes of the first primary share the route of lane 0.
		for _, lane := range []int{0, 5, 16} {
			from := (lane/16 + round) % 2
			move(t, fmt.Sprint(slots[lane]), cluster.Primaries[from], cluster.Primaries[1-from])
			awaitOneView(t, cluster)
		}
	}
	l.awaitAnswers()
	l.stop()
	l.check(0, 5, 16)
	for _, server := range cluster.Primaries {
		wantKeysInTheirSlots(t, server)
	}
}

// awaitOneView blocks until the primaries agree on who has each slot. Otherwise two moves in a row can
// claim the same epoch, and Redis itself loses keys.
func awaitOneView(t *testing.T, cluster *testenv.Deployment) {
	t.Helper()
	viewOf := func(server *testenv.Redis) string {
		var view []string
		for line := range strings.Lines(strings.TrimPrefix(server.Text(t, "CLUSTER", "NODES"), "txt:")) {
			words := strings.Fields(line)
			view = append(view, fmt.Sprint(words[0], words[6], words[8:]))
		}
		slices.Sort(view)
		return fmt.Sprint(view)
	}
	testenv.Eventually(t, "the primaries to agree", func() bool {
		view := viewOf(cluster.Primaries[0])
		return viewOf(cluster.Primaries[1]) == view && viewOf(cluster.Primaries[2]) == view
	})
}

func TestAHalfMovedSlotHoldsUpOnlyItsLane(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartCluster(t, false)
	from, to, slot := cluster.Primaries[0], cluster.Primaries[1], fmt.Sprint(slots[0])
	s := open(t, Options{URL: cluster.URL})
	split := func() []*store.Step {
		steps := stepsIn(0)
		steps[0].Charges = append(steps[0].Charges, steps[0].Charges[0])
		steps[0].Charges[1].Table = store.NewTable(store.Live, "other", "")
		return steps
	}
	wantLeft(t, s, 999, append(split(), stepsIn(1, 2)...))
	awaitWide(t, s)
	to.Do(t, "CLUSTER", "SETSLOT", slot, "IMPORTING", from.ID(t))
	from.Do(t, "CLUSTER", "SETSLOT", slot, "MIGRATING", to.ID(t))
	moved := locate(&split()[0].Charges[1], 0, field{})
	host, port, _ := strings.Cut(to.Address, ":")
	from.Do(t, "MIGRATE", host, port, moved.name(DefaultNamespace), "0", "20000")

	// The wide call is refused, and must not charge the lanes before or after the one that is moving.
	steps, done := slices.Concat(stepsIn(1), split(), stepsIn(2)), make(chan struct{})
	go func() {
		defer close(done)
		s.ApplyEach(t.Context(), steps)
	}()
	testenv.Eventually(t, "a refusal", func() bool {
		return strings.Contains(from.Text(t, "INFO", "errorstats")+to.Text(t, "INFO", "errorstats"), "TRYAGAIN")
	})
	for n := range int64(50) {
		wantLeft(t, s, 999-n, stepsIn(3, 4, 31))
	}
	testenv.MoveSlot(t, slot, from, to)
	<-done
	for i, step := range steps {
		testenv.Prints(t, fmt.Sprint(i, " <nil> 998"), i, step.Err, step.Charges[0].Outcome.Remaining)
	}
	wantLeft(t, s, 997, append(split(), stepsIn(1, 2)...))
}

// The writes of wide calls must reach their own slots on a replica, and in a reloaded AOF.
func TestFailoverUnderLoadIsExact(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartCluster(t, true, "--appendonly", "yes", "--appendfsync", "no", "--cluster-node-timeout", "60000")
	primary, replica := cluster.Primaries[0], cluster.Replica
	l := newLoad(t, cluster.URL)
	var disturbed []int
	for lane, slot := range slots {
		if primary.HasSlot(t, fmt.Sprint(slot)) {
			disturbed = append(disturbed, lane)
		}
	}
	promote := func(server *testenv.Redis, command ...string) {
		var asked time.Time
		testenv.Eventually(t, "a failover", func() bool {
			hasSlots := server.HasSlot(t, "0")
			if !hasSlots && time.Since(asked) > 6*time.Second { // Redis gives up after 5 seconds.
				asked = time.Now()
				server.Do(t, command...)
			}
			return hasSlots
		})
	}
	awaitRecovery := func() {
		l.awaitAnswers()
		l.awaitWide()
		l.awaitAnswers()
	}

	// A planned failover loses nothing.
	l.start()
	l.awaitAnswers()
	promote(replica, "CLUSTER", "FAILOVER")
	awaitRecovery()
	l.stop()
	l.check(disturbed...)
	wantKeysInTheirSlots(t, replica)

	// Nor does a crash, if the replica has every write.
	cluster.Primaries[0], cluster.Replica = replica, primary
	testenv.Eventually(t, "the old primary to follow", func() bool {
		return strings.Contains(primary.Text(t, "INFO", "replication"), "master_link_status:up")
	})
	cluster.AwaitReplica(t)
	crashed := replica.ID(t)
	replica.Stop(os.Kill)
	l.start()
	promote(primary, "CLUSTER", "FAILOVER", "TAKEOVER")
	// Until the long node timeout has passed, CLUSTER SHARDS would list the dead server as online.
	for _, server := range []*testenv.Redis{primary, cluster.Primaries[1], cluster.Primaries[2]} {
		_ = server.Try(t, "CLUSTER", "FORGET", crashed) // Newer servers hear of it from the first.
	}
	awaitRecovery()
	l.stop()
	l.check(disturbed...)

	restarted := cluster.Primaries[2]
	restarted.Restart(t)
	l.check(allLanes()...)
	wantKeysInTheirSlots(t, restarted)
}
