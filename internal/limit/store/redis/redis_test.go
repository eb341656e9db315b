package redis

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/limit/store/storetest"
	"github.com/weirhq/weir/internal/testenv"
)

func open(t *testing.T, options Options) *Store {
	t.Helper()
	if options.Timeout == 0 {
		options.Timeout = 30 * time.Second
	}
	s, err := Open(options)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { s.Close() })
	return s
}

func opener(server *testenv.Redis) storetest.Opener {
	return func(t *testing.T, clock func() int64) store.Store {
		return open(t, Options{URL: server.URL(), Clock: clock})
	}
}

func TestConformance(t *testing.T) {
	server := testenv.StartRedis(t)
	storetest.Run(t, opener(server))
	wantTTLs(t, server)
}

func TestConformanceOnCluster(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartCluster(t, false)
	storetest.Run(t, func(t *testing.T, clock func() int64) store.Store {
		return open(t, Options{URL: cluster.URL, Clock: clock})
	})
}

func TestAgreesWithMemory(t *testing.T) {
	server := testenv.StartRedis(t)
	storetest.Compare(t, opener(server), func(t *testing.T, clock func() int64) store.Store {
		s, err := memory.Open(memory.Options{Clock: clock})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { s.Close() })
		return s
	})
	wantTTLs(t, server)
}

func wantTTLs(t *testing.T, server *testenv.Redis) {
	t.Helper()
	const lasting = `local keys = redis.call('KEYS', '*')
		for _, key in ipairs(keys) do if redis.call('PTTL', key) == -1 then return key .. ' has no TTL' end end
		return #keys == 0 and 'there are no keys' or ''`
	if fault, _ := server.Do(t, "EVAL", lasting, "0").ToString(); fault != "" {
		t.Error(fault)
	}
}

func step(kind algorithm.Kind, limit int64, period time.Duration, key int) *store.Step {
	rule := algorithm.Rule{Kind: kind, Limit: limit, Period: period.Microseconds()}
	if kind.IsBucket() {
		rule = algorithm.NewBucket(kind, limit, rule.Period)
		rule.Limit, rule.Period = limit, period.Microseconds()
	}
	c := store.Charge{Table: store.NewTable(store.Live, "api", ""), Rule: &rule, Cost: 1}
	c.Key.Set([]byte(strconv.Itoa(key)))
	return &store.Step{Charges: []store.Charge{c}}
}

func admits(t *testing.T, s *Store, step *store.Step) bool {
	t.Helper()
	if err := s.Apply(context.Background(), step); err != nil {
		t.Error(err)
	}
	return step.Admitted()
}

func inParallel(callers, calls int, call func(i int)) {
	var next atomic.Int64
	var group sync.WaitGroup
	for range callers {
		group.Go(func() {
			for i := int(next.Add(1)); i <= calls; i = int(next.Add(1)) {
				call(i)
			}
		})
	}
	group.Wait()
}

func TestEveryKeyExpires(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	s := open(t, Options{URL: server.URL()})
	kinds := append(algorithm.RateKinds(), algorithm.Permits)
	inParallel(200, 10_000, func(i int) {
		next := step(kinds[i%len(kinds)], 50, 20*time.Millisecond, i%97)
		next.Ticket = store.Ticket{Action: store.Open, ID: store.TicketID{byte(i), byte(i >> 8)}, Life: 20_000}
		admits(t, s, next)
	})
	wantTTLs(t, server)
	s.Close() // or its heartbeat would stay
	testenv.Eventually(t, "Redis to empty", func() bool {
		keys, _ := server.Do(t, "KEYS", "*").AsStrSlice()
		return len(keys) == 0
	})
}

func TestExpiredFieldsLeaveABusyHash(t *testing.T) {
	server := testenv.StartRedis(t)
	var now atomic.Int64
	now.Store(time.Now().UnixMicro())
	s := open(t, Options{URL: server.URL(), Clock: now.Load})
	const each = 10_000
	for round := range 4 {
		inParallel(100, each, func(i int) { admits(t, s, step(algorithm.TokenBucket, 1, time.Minute, round*each+i)) })
		now.Add(5 * 60e6)
	}
	now.Add(-5 * 60e6)
	const count = `local n = 0 for _, key in ipairs(redis.call('KEYS', '*:live:*')) do n = n + redis.call('HLEN', key) - 1 end return n`
	if fields, _ := server.Do(t, "EVAL", count, "0").AsInt64(); fields != each {
		t.Errorf("%d fields are held, want the %d in use", fields, each)
	}
}

func TestSweepsAreSpreadOverTime(t *testing.T) {
	// With no compact form, each hash takes several pages.
	server := testenv.StartRedis(t, "--hash-max-ziplist-entries", "0")
	var now atomic.Int64
	now.Store(time.Now().UnixMicro())
	s := open(t, Options{URL: server.URL(), Clock: now.Load})
	pagesAfter := func(pause time.Duration, keys int) (pages int) {
		server.Do(t, "CONFIG", "RESETSTAT")
		now.Add(pause.Microseconds())
		inParallel(100, keys, func(i int) {
			now.Add(1)
			admits(t, s, step(algorithm.TokenBucket, 100, 1000*time.Hour, i))
		})
		_, stats, _ := strings.Cut(server.Text(t, "INFO", "commandstats"), "cmdstat_hscan:")
		_, _ = fmt.Sscanf(stats, "calls=%d", &pages) // a command that was not called has no line
		return pages
	}
	pagesAfter(0, 10_000)
	if pages := pagesAfter(30*time.Second, 1000); pages == 0 || pages >= shardCount {
		t.Errorf("%d of the hashes began their first sweep together", pages)
	}
	testenv.Equal(t, "the pages read while nothing has expired", pagesAfter(time.Minute, 1000), shardCount)
}

func TestCallersShareScriptCalls(t *testing.T) {
	server := testenv.StartRedis(t)
	s := open(t, Options{URL: server.URL()})
	var admitted atomic.Int64
	inParallel(200, 5000, func(int) {
		if admits(t, s, step(algorithm.SlidingLog, 1234, time.Hour, 0)) {
			admitted.Add(1)
		}
	})
	stats, _ := server.Do(t, "INFO", "commandstats").ToString()
	_, stats, _ = strings.Cut(stats, "cmdstat_evalsha:")
	var calls int
	if _, err := fmt.Sscanf(stats, "calls=%d", &calls); err != nil || calls > 2500 || admitted.Load() != 1234 {
		t.Errorf("%d script calls (%v) admitted %d", calls, err, admitted.Load())
	}
}

func TestNamespacesAreApart(t *testing.T) {
	server := testenv.StartRedis(t)
	for _, namespace := range []string{"shop", "blog"} {
		s := open(t, Options{URL: server.URL(), Namespace: namespace})
		if !admits(t, s, step(algorithm.TokenBucket, 1, time.Hour, 0)) || admits(t, s, step(algorithm.TokenBucket, 1, time.Hour, 0)) {
			t.Errorf("%s does not admit exactly one", namespace)
		}
	}
}

func TestTagsSpreadOverClusterSlots(t *testing.T) {
	server := testenv.StartRedis(t, "--cluster-enabled", "yes", "--cluster-port", strings.Split(testenv.FreeAddress(t), ":")[1])
	for shard := range uint8(shardCount) {
		at := location{table: "live:{a}:0", kind: algorithm.TokenBucket, shard: shard}
		slot, _ := server.Do(t, "CLUSTER", "KEYSLOT", string(at.appendName(nil, "weir"))).AsInt64()
		if slot/(16384/shardCount) != int64(shard) {
			t.Errorf("shard %d is in slot %d", shard, slot)
		}
	}
}

func TestSilentRedisTimesOutAndRecovers(t *testing.T) {
	server := testenv.StartRedis(t)
	s := open(t, Options{URL: server.URL(), Timeout: 50 * time.Millisecond})
	server.Do(t, "CLIENT", "PAUSE", "60000", "WRITE")
	inParallel(50, 200, func(i int) {
		if err := s.Apply(context.Background(), step(algorithm.TokenBucket, 5, time.Hour, i)); !errors.Is(err, errTimeout) {
			t.Errorf("while paused: %v", err)
		}
	})
	server.Do(t, "CLIENT", "UNPAUSE")
	server.Do(t, "SCRIPT", "FLUSH")
	server.Do(t, "CLIENT", "KILL", "TYPE", "normal")
	testenv.Eventually(t, "an answer", func() bool {
		return s.Apply(context.Background(), step(algorithm.TokenBucket, 5, time.Hour, 0)) == nil
	})
}
