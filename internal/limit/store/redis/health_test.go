package redis

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weirhq/weir/internal/base/redisconn"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/testenv"
)

func TestNodesCountEachOther(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	first := open(t, Options{URL: server.URL()})
	second := open(t, Options{URL: server.URL()})
	open(t, Options{URL: server.URL(), Namespace: "other"})
	testenv.Eventually(t, "two nodes", func() bool { return first.Health().Nodes == 2 && second.Health().Nodes == 2 && second.Health().Known })
	second.Close()
	testenv.Eventually(t, "one node", func() bool { return first.Health().Nodes == 1 })
}

func TestWarnsOfEviction(t *testing.T) {
	t.Parallel()
	warnings := make(chan string, 8)
	for _, policy := range []string{"noeviction", "volatile-lru"} {
		server := testenv.StartRedis(t, "--maxmemory-policy", policy)
		open(t, Options{URL: server.URL(), OnWarning: func(warning string) { warnings <- warning }})
		testenv.Eventually(t, "a look at the server", func() bool {
			return strings.Contains(server.Text(t, "INFO", "commandstats"), "cmdstat_eval") && len(warnings) > 0 == (policy != "noeviction")
		})
	}
	if warning := <-warnings; !strings.Contains(warning, "volatile-lru") || len(warnings) > 0 {
		t.Errorf("got %q and %d more", warning, len(warnings))
	}
}

func TestWrongTopologyStopsTheStart(t *testing.T) {
	t.Parallel()
	cluster, sentinel := testenv.StartCluster(t, false), testenv.StartSentinel(t)
	for url, want := range map[string]string{
		cluster.Primaries[0].URL():                            "use redis+cluster://",
		strings.Replace(sentinel.URL, "/main", "/other", 1):   "No such master",
		strings.Replace(sentinel.URL, "watchword", "oops", 1): "WRONGPASS",
	} {
		if _, err := Open(Options{URL: url, Timeout: time.Minute}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", url, err, want)
		}
	}
}

func TestOnlyTheShardThatFailedReturns(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartCluster(t, false)
	s := open(t, Options{URL: cluster.URL})
	cluster.Primaries[0].Do(t, "CONFIG", "SET", "maxmemory", "1")
	answers := func(key int) bool {
		return s.Apply(t.Context(), step(algorithm.TokenBucket, 1000, time.Hour, key)) == nil
	}
	var lost, spared int
	for answers(lost) {
		lost++
	}
	for !answers(spared) {
		spared++
	}
	charge := func(key int) *store.Charge { return &step(algorithm.TokenBucket, 1000, time.Hour, key).Charges[0] }
	testenv.Eventually(t, "an outage", func() bool { return s.lanes[s.laneOf(charge(lost))].downError() != nil })
	cluster.Primaries[0].Do(t, "CONFIG", "SET", "maxmemory", "0")
	testenv.Eventually(t, "its end", func() bool { return !s.Returned(charge(lost)).IsZero() })
	if at := s.Returned(charge(spared)); !at.IsZero() {
		t.Errorf("another shard returned at %v", at)
	}
}

func TestChargeOfUnknownOutcomeIsSentOnce(t *testing.T) {
	t.Parallel()
	d := testenv.StartPrimary(t)
	s, direct := open(t, Options{URL: d.URL, Timeout: 2 * time.Second}), open(t, Options{URL: d.Primaries[0].URL()})
	next := func() *store.Step { return step(algorithm.SlidingLog, 10, time.Hour, 0) }
	left := func() int64 {
		peek := next()
		peek.Charges[0].Mode = store.Peek
		admits(t, direct, peek)
		return peek.Charges[0].Outcome.Remaining
	}
	admits(t, s, next())
	d.Gate.Cut()
	if err := s.Apply(t.Context(), next()); err == nil || errors.Is(err, store.ErrNotApplied) {
		t.Fatalf("got %v", err)
	}
	d.Gate.Heal()
	testenv.Eventually(t, "the late charge", func() bool { return left() < 9 })
	testenv.Eventually(t, "an answer", func() bool { return s.Apply(t.Context(), step(algorithm.SlidingLog, 10, time.Hour, 1)) == nil })
	if got := left(); got != 8 {
		t.Errorf("%d are left after two charges", got)
	}
}

// queueWith has a call that stands in for Redis, since only fake time can make
// that slow by a known amount.
func queueWith(timeout time.Duration, onSilence func(*batch), call func()) *queue {
	q := &queue{timeout: timeout, maxWaiting: 64, onSilence: onSilence, admit: func(*batch) bool { return true }}
	q.arrived.L = &q.mu
	q.onOverdue = func(b *batch) {
		go func() {
			call()
			b.complete(nil)
			q.finishAside(b)
		}()
	}
	go func() {
		for b := q.next(nil); b != nil; b = q.next(b) {
			call()
			b.complete(nil)
		}
	}()
	return q
}

func TestSlowRedisThatAnswersInTimeIsNoOutage(t *testing.T) {
	for _, roundTrip := range []int{30, 55, 70, 85} {
		synctest.Test(t, func(t *testing.T) {
			q := queueWith(100*time.Millisecond, func(*batch) {}, func() { time.Sleep(time.Duration(roundTrip) * time.Millisecond) })
			defer q.close()
			var calls sync.WaitGroup
			var failed atomic.Int64
			for i := range 1000 {
				calls.Go(func() {
					if q.await(t.Context(), []*store.Step{step(algorithm.TokenBucket, 1, time.Hour, i)}) != nil {
						failed.Add(1)
					}
				})
				time.Sleep(time.Millisecond)
			}
			calls.Wait()
			if failed.Load() > 0 {
				t.Errorf("%d calls failed with a round trip of %d ms", failed.Load(), roundTrip)
			}
		})
	}
}

func TestOverloadIsNoOutage(t *testing.T) {
	const timeout = 100 * time.Millisecond
	for answersAfter, want := range map[time.Duration]error{20 * time.Millisecond: store.ErrOverloaded, time.Hour: errTimeout} {
		synctest.Test(t, func(t *testing.T) {
			silences := 0
			var busy sync.Mutex
			var free time.Time
			q := queueWith(timeout, func(*batch) { silences++ }, func() {
				busy.Lock()
				if time.Until(free) < 0 {
					free = time.Now()
				}
				free = free.Add(answersAfter)
				wait := time.Until(free)
				busy.Unlock()
				time.Sleep(wait)
			})
			errs := make(chan error, 100*maxBatch)
			start := time.Now()
			inParallel(cap(errs), cap(errs), func(i int) {
				errs <- q.await(context.Background(), []*store.Step{step(algorithm.TokenBucket, 1, time.Hour, i)})
			})
			close(errs)
			if time.Since(start) > timeout {
				t.Errorf("the flood took %v", time.Since(start))
			}
			count := 0
			for err := range errs {
				if errors.Is(err, want) {
					count++
				} else if errors.Is(err, errTimeout) {
					t.Fatal("a Redis that answers is blamed")
				}
			}
			q.close()
			time.Sleep(100 * time.Hour)
			if count < cap(errs)/2 || (silences > 0) != errors.Is(want, errTimeout) {
				t.Errorf("%d got %q, and the breaker heard of %d", count, want, silences)
			}
		})
	}
}

func TestAFullRedisIsFoundWithNoTraffic(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	s := open(t, Options{URL: server.URL()})
	server.Do(t, "CONFIG", "SET", "maxmemory", "1")
	testenv.Eventually(t, "an outage", func() bool { return strings.Contains(fmt.Sprint(s.Health().Down), "OOM") })
}

func TestASilentSentinelIsGivenUp(t *testing.T) {
	t.Parallel()
	d := testenv.StartSentinel(t)
	s, err := Open(Options{URL: d.URL, Timeout: time.Minute})
	if err != nil {
		t.Fatal(err)
	}
	d.Sentinel.Signal(syscall.SIGSTOP)
	time.Sleep(2 * redisconn.RefreshEvery)
	var closed atomic.Bool
	go func() { closed.Store(s.Close() == nil) }()
	testenv.Eventually(t, "the store to close", closed.Load)
}
