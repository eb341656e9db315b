package redis

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/testenv"
)

const trimQuota = 100

// floodedLimit is a table with its rule, on a store.
type floodedLimit struct {
	*testing.T
	store *Store
	store.Counted
}

func newFloodedLimit(t *testing.T, s *Store, name string, kind algorithm.Kind) floodedLimit {
	// No window of this length turns, and no token comes back, while a test runs.
	rule := step(kind, trimQuota, 3650*24*time.Hour, 0).Charges[0].Rule
	return floodedLimit{t, s, store.Counted{Table: store.NewTable(store.Live, name, ""), Rule: rule}}
}

// charge applies a cost to that many keys, and returns what each has left.
func (l floodedLimit) charge(prefix string, keys int, mode store.Mode, cost int64) (left []int64) {
	l.Helper()
	steps := make([]*store.Step, keys)
	for n := range steps {
		c := store.Charge{Table: l.Table, Rule: l.Rule, Mode: mode, Cost: cost}
		c.Key.Set([]byte(prefix + strconv.Itoa(n)))
		steps[n] = &store.Step{Charges: []store.Charge{c}}
	}
	l.store.ApplyEach(l.Context(), steps)
	for _, step := range steps {
		if step.Err != nil {
			l.Fatal(step.Err)
		}
		left = append(left, step.Charges[0].Outcome.Remaining)
	}
	return left
}

// held is how many of the keys have some of their quota in use.
func (l floodedLimit) held(prefix string, keys int) (n int) {
	l.Helper()
	for _, left := range l.charge(prefix, keys, store.Peek, 0) {
		if left < l.Rule.Limit {
			n++
		}
	}
	return n
}

// trim calls Trim as often as a node does in 20 seconds, and adds up the results.
func (l floodedLimit) trim(maxKeys int, others ...store.Counted) (sum store.Trimmed) {
	l.Helper()
	for range 20 {
		got, err := l.store.Trim(l.Context(), append(others, l.Counted), maxKeys)
		if err != nil {
			l.Fatal(err)
		}
		sum.Dropped += got.Dropped
		sum.LargestShare = max(sum.LargestShare, got.LargestShare)
		if got.Stuck != "" {
			sum.Stuck = got.Stuck
			break
		}
	}
	return sum
}

func wantFloodTrimmed(t *testing.T, s *Store, kind algorithm.Kind) {
	t.Helper()
	const flood, maxKeys = 6000, 200
	l := newFloodedLimit(t, s, kind.String(), kind)
	other := newFloodedLimit(t, s, "other"+kind.String(), kind)
	l.charge("spent", 50, store.Enforce, trimQuota)
	l.charge("in part", 50, store.Enforce, 5)
	other.charge("caller", 500, store.Enforce, 1)
	l.charge("flood", flood, store.Enforce, 1)

	got := l.trim(maxKeys, other.Counted)
	held := l.held("flood", flood)
	if held+100 > keysWithoutMaxmemory*maxKeys || got != (store.Trimmed{Dropped: int64(flood - held), LargestShare: 0.01}) {
		t.Errorf("%v: got %+v, with %d of the flood held", kind, got, held)
	}
	if kept := l.held("spent", 50) + l.held("in part", 50) + other.held("caller", 500); kept != 600 {
		t.Errorf("%v: %d of the 600 other counters are held", kind, kept)
	}
}

func TestTrimBoundsAFloodedLimit(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	s := openAsUser(t, &testenv.Deployment{URL: server.URL(), Primaries: []*testenv.Redis{server}}, "")
	for _, kind := range []algorithm.Kind{algorithm.FixedWindow, algorithm.SlidingWindow, algorithm.TokenBucket, algorithm.SlidingLog} {
		wantFloodTrimmed(t, s, kind)
	}
	hashes, _ := server.Do(t, "SCAN", "0", "MATCH", "*:live:*", "TYPE", "hash", "COUNT", "100000").AsScanEntry()
	for _, hash := range hashes.Elements {
		if kept, _ := server.Do(t, "HEXISTS", hash, "housekeeping:v1").AsBool(); !kept {
			t.Errorf("%s has lost its housekeeping", hash)
		}
	}
	wantTTLs(t, server)
}

func TestTrimOnACluster(t *testing.T) {
	t.Parallel()
	s := openAsUser(t, testenv.StartCluster(t, false), "+asking +cluster|slots +cluster|shards")
	wantFloodTrimmed(t, s, algorithm.FixedWindow)

	// Logs are bounded on each of the three primaries.
	l := newFloodedLimit(t, s, "logs", algorithm.SlidingLog)
	l.charge("spent", 50, store.Enforce, trimQuota)
	l.charge("flood", 6000, store.Enforce, 1)
	got := l.trim(50)
	if held := l.held("flood", 6000); held > 3*keysWithoutMaxmemory*50 || got.Dropped != int64(6000-held) || l.held("spent", 50) != 50 {
		t.Errorf("got %+v, with %d of the flood held", got, held)
	}
}

func TestTrimWithoutINFO(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t, strings.Fields("--maxmemory 1gb --user limiter on >pass "+aclRules+" -info")...)
	wantFloodTrimmed(t, open(t, Options{URL: "redis://limiter:pass@" + server.Address}), algorithm.FixedWindow)
}

// inHashesAndLogs runs a test for each of the two ways in which counters are stored.
func inHashesAndLogs(t *testing.T, test func(*testing.T, algorithm.Kind)) {
	t.Helper()
	for _, kind := range []algorithm.Kind{algorithm.FixedWindow, algorithm.SlidingLog} {
		t.Run(kind.String(), func(t *testing.T) { test(t, kind) })
	}
}

func TestTrimNeverDropsASpentCounter(t *testing.T) {
	t.Parallel()
	inHashesAndLogs(t, wantSpentCountersKept)
}

func wantSpentCountersKept(t *testing.T, kind algorithm.Kind) {
	l := newFloodedLimit(t, open(t, Options{URL: testenv.StartRedis(t).URL()}), "a", kind)
	overridden := l
	overridden.Rule = new(*l.Rule)
	overridden.Rule.Limit = 3
	l.charge("spent", 1000, store.Enforce, trimQuota)
	overridden.charge("overridden", 1000, store.Enforce, 3)
	got := l.trim(10, overridden.Counted)
	if got != (store.Trimmed{Stuck: l.Table.Name}) || l.held("spent", 1000)+l.held("overridden", 1000) != 2000 {
		t.Errorf("got %+v", got)
	}
}

// leaveRoom sets maxmemory to that many bytes above what is in use.
func leaveRoom(t *testing.T, server *testenv.Redis, room int) {
	var used int
	_, rest, _ := strings.Cut(server.Text(t, "INFO", "memory"), "used_memory:")
	if _, err := fmt.Sscan(rest, &used); err != nil {
		t.Fatal(err)
	}
	server.Do(t, "CONFIG", "SET", "maxmemory", strconv.Itoa(used+room))
}

func TestTrimKeepsAFloodFromFillingRedis(t *testing.T) {
	t.Parallel()
	inHashesAndLogs(t, wantRoomKept)
}

func wantRoomKept(t *testing.T, kind algorithm.Kind) {
	server := testenv.StartRedis(t, "--hash-max-listpack-entries", "16")
	l := newFloodedLimit(t, open(t, Options{URL: server.URL()}), "a", kind)
	l.charge("spent", 50, store.Enforce, trimQuota)
	l.charge("caller", 2000, store.Enforce, 2)
	leaveRoom(t, server, map[algorithm.Kind]int{algorithm.FixedWindow: 2 << 20, algorithm.SlidingLog: 8 << 20}[kind])
	if got := l.trim(1); got != (store.Trimmed{}) {
		t.Errorf("with memory to spare: %+v", got)
	}
	// The flood takes about twice the room, and a charge that Redis refuses fails the test.
	var dropped int64
	for second := range 30 {
		l.charge(fmt.Sprint(second, "."), 2000, store.Enforce, 1)
		for more := true; more; {
			got, err := l.store.Trim(t.Context(), []store.Counted{l.Counted}, 1)
			if err != nil {
				t.Fatal(err)
			}
			dropped += got.Dropped
			more = got.Dropped > 0
		}
	}
	if kept := l.held("spent", 50) + l.held("caller", 2000); dropped == 0 || kept != 2050 {
		t.Errorf("%d were dropped, and %d of the 2050 callers are held", dropped, kept)
	}
}

func TestTrimFreesAFullRedisButNotFromOthersData(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t, "--hash-max-listpack-entries", "16")
	l := newFloodedLimit(t, open(t, Options{URL: server.URL()}), "a", algorithm.FixedWindow)
	l.charge("flood", 20_000, store.Enforce, 1)
	server.Do(t, "SETRANGE", "theirs", strconv.Itoa(30<<20), "x")
	leaveRoom(t, server, 1<<20)
	if got := l.trim(1); got != (store.Trimmed{}) {
		t.Errorf("beside another's data: %+v", got)
	}
	server.Do(t, "DEL", "theirs")
	leaveRoom(t, server, -200_000)
	if got := l.trim(1); got.Dropped == 0 {
		t.Errorf("in a full Redis: %+v", got)
	}
	testenv.Eventually(t, "Redis to take charges again", func() bool {
		return l.store.Apply(t.Context(), step(algorithm.FixedWindow, 1, time.Hour, 0)) == nil
	})
}
