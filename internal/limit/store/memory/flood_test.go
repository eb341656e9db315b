package memory

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"github.com/weirhq/weir/internal/base/journal"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

const quota = 100

// limit is a table with its rule, on a store.
type limit struct {
	*testing.T
	store *Store
	table *store.Table
	rule  algorithm.Rule
}

func newLimit(t *testing.T, s *Store, name string, kind algorithm.Kind) limit {
	rule := algorithm.Rule{Kind: kind, Period: month.Microseconds()}
	if kind == algorithm.TokenBucket {
		rule = algorithm.NewBucket(kind, quota, month.Microseconds())
	}
	rule.Limit = quota
	return limit{t, s, store.NewTable(store.Live, name, ""), rule}
}

func (l limit) step(key string, mode store.Mode, cost int64) *store.Step {
	c := store.Charge{Table: l.table, Rule: &l.rule, Mode: mode, Cost: cost}
	c.Key.Set([]byte(key))
	return &store.Step{Charges: []store.Charge{c}}
}

func (l limit) admits(key string, cost int64) bool {
	l.Helper()
	step := l.step(key, store.Enforce, cost)
	left(l.T, l.store, step)
	return step.Admitted()
}

func (l limit) flood(prefix string, keys int, cost int64) {
	l.Helper()
	for n := range keys {
		if !l.admits(prefix+strconv.Itoa(n), cost) {
			l.Fatalf("the new key %s%d was denied", prefix, n)
		}
	}
}

func (l limit) wantLeft(key string, want int64) {
	l.Helper()
	if got := left(l.T, l.store, l.step(key, store.Peek, 0)); got != want {
		l.Errorf("%s has %d left, want %d", key, got, want)
	}
}

func TestFloodServesNewCallersAndDeniesSpentOnes(t *testing.T) {
	kinds := []algorithm.Kind{algorithm.FixedWindow, algorithm.SlidingWindow, algorithm.SlidingLog, algorithm.TokenBucket}
	for _, kind := range kinds {
		for _, cost := range []int64{1, 90, quota} {
			t.Run(fmt.Sprint(kind, " with a flood that spends ", cost), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					options := Options{MaxKeys: 100, Snapshot: filepath.Join(t.TempDir(), "counters")}
					l := newLimit(t, open(t, options), "a", kind)
					l.admits("spent before", quota)
					l.admits("in part before", 7)
					time.Sleep(upkeepEvery)
					l.flood("first", 500, cost)
					l.admits("spent during", quota)
					// A caller who keeps coming is counted exactly, however little it uses.
					for n := range 50 {
						l.admits("active", 1)
						l.flood(fmt.Sprint("second", n, "."), 10, cost)
					}
					check := func(l limit) {
						l.wantLeft("spent before", 0)
						l.wantLeft("in part before", quota-7)
						l.wantLeft("spent during", 0)
						l.wantLeft("active", quota-50)
						if !l.admits("new", quota) || l.admits("new", 1) || l.admits("spent during", 1) {
							t.Error("a caller did not get exactly its quota")
						}
						if l.store.Len() > 100 {
							t.Errorf("%d counters are held", l.store.Len())
						}
					}
					time.Sleep(upkeepEvery)
					synctest.Wait()
					check(newLimit(t, open(t, Options{MaxKeys: 100, Snapshot: crashCopy(t, options.Snapshot, 0)}), "a", kind))

					got := l.store.Evictions()
					share := float64(cost) / quota
					if gone := got.Dropped + got.Condensed; gone != int64(1004-l.store.Len()) || got.Spent != 0 || got.LargestShare > share*9/8 {
						t.Errorf("got %+v, with %d counters held", got, l.store.Len())
					}
					if cost == 1 && got.LargestShare < share {
						t.Errorf("the largest share forgiven is given as %v", got.LargestShare)
					}
					if err := l.store.Close(); err != nil {
						t.Fatal(err)
					}
					check(newLimit(t, open(t, options), "a", kind))
				})
			})
		}
	}
}

func TestFloodGivesWayWithinItsOwnLimit(t *testing.T) {
	s := open(t, Options{MaxKeys: 100})
	flooded := newLimit(t, s, "flooded", algorithm.FixedWindow)
	other := newLimit(t, s, "other", algorithm.FixedWindow)
	flooded.flood("first", 200, 40)
	other.flood("caller", 25, 1)
	flooded.flood("second", 2000, 40)
	for n := range 25 {
		other.wantLeft(fmt.Sprint("caller", n), quota-1)
	}
}

func TestMostUsedCountersOutlastAFlood(t *testing.T) {
	l := newLimit(t, open(t, Options{MaxKeys: 100}), "a", algorithm.FixedWindow)
	l.flood("first", 200, 1)
	l.flood("caller", 40, 2)
	// An override makes a small amount the whole quota.
	overridden := l
	overridden.rule.Limit = 1
	overridden.admits("overridden", 1)
	l.flood("second", 2000, 1)
	for n := range 40 {
		l.wantLeft(fmt.Sprint("caller", n), quota-2)
	}
	overridden.wantLeft("overridden", 0)
}

func TestCondensedCounterFollowsResetsRefundsAndRaises(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "counters")
		l := newLimit(t, open(t, Options{MaxKeys: 10, Snapshot: path}), "a", algorithm.FixedWindow)
		l.flood("key", 100, quota)
		time.Sleep(upkeepEvery)
		synctest.Wait()
		left(t, l.store, l.step("key50", store.Reset, 0))
		left(t, l.store, l.step("key51", store.Refund, 30))
		time.Sleep(upkeepEvery)
		synctest.Wait()
		for _, s := range []*Store{l.store, open(t, Options{MaxKeys: 10, Snapshot: crashCopy(t, path, 0)})} {
			l.store = s
			l.wantLeft("key50", quota)
			l.wantLeft("key51", 30)
			raised := l
			raised.rule.Limit += 5
			raised.wantLeft("key52", 5)
		}
	})
}

func TestCondensedCountersAreBoundedAndCounted(t *testing.T) {
	l := newLimit(t, open(t, Options{MaxKeys: 10}), "a", algorithm.FixedWindow)
	l.store.spent.generationSize = 100
	l.flood("first", 50, quota)
	for n := range 20 {
		l.flood(fmt.Sprint("second", n, "."), 50, quota)
		if l.admits("first30", 1) {
			t.Fatal("a spent caller who kept trying was let in")
		}
	}
	held := len(l.store.spent.newer) + len(l.store.spent.older)
	got := l.store.Evictions()
	if held > 200 || got.Spent != int64(1050-held-l.store.Len()) || got.Dropped != got.Spent || got.LargestShare != 1 {
		t.Errorf("got %+v, with %d condensed", got, held)
	}
}

func TestFloodOfTicketsAndPermits(t *testing.T) {
	s := open(t, Options{MaxKeys: 100})
	budget := newLimit(t, s, "budget", algorithm.FixedWindow)
	permits := newLimit(t, s, "permits", algorithm.Permits)
	permits.rule.Limit = 1
	withTicket := func(action store.TicketAction, n int, mode store.Mode) *store.Step {
		step := permits.step(strconv.Itoa(n), mode, 1)
		step.Ticket = store.Ticket{Action: action, Life: month.Microseconds()}
		binary.BigEndian.PutUint32(step.Ticket.ID[:], uint32(n))
		left(t, s, step)
		return step
	}
	for n := range 1000 {
		if !withTicket(store.Open, n, store.Enforce).Admitted() {
			t.Fatalf("caller %d was denied", n)
		}
		if n == 500 {
			budget.admits("caller", 3)
		}
	}
	budget.wantLeft("caller", quota-3)
	for _, n := range []int{0, 999} {
		permits.wantLeft(strconv.Itoa(n), 0)
		if found := withTicket(store.Finish, n, store.Refund).Ticket.Found; found != store.TicketOpen {
			t.Errorf("ticket %d was found as %v", n, found)
		}
		permits.wantLeft(strconv.Itoa(n), 1)
	}
	if got := s.Evictions(); got.Tickets < 900 || got.Spent < 900 || s.Len() > 100 {
		t.Errorf("got %+v, with %d held", got, s.Len())
	}
}

func TestWeirsOwnCountersNeverGiveWay(t *testing.T) {
	options := Options{MaxKeys: 100, Snapshot: filepath.Join(t.TempDir(), "counters")}
	l := newLimit(t, open(t, options), "a", algorithm.FixedWindow)
	l.flood("first", 200, 50)
	notes := newLimit(t, l.store, "a:loans", algorithm.Note)
	notes.rule.Limit = 0
	notes.rule.Text = "a loan"
	notes.flood("key", 50, 1)
	if err := l.store.Apply(t.Context(), notes.step("one too many", store.Enforce, 1)); !errors.Is(err, store.ErrOverloaded) {
		t.Errorf("a note beyond their cap: %v", err)
	}
	marks := l
	marks.table = store.NewTable(store.Own, "marks", "")
	marks.flood("key", 60, 1)
	if err := l.store.Close(); err != nil {
		t.Fatal(err)
	}
	l.store = open(t, options)
	notes.store = l.store
	marks.store = l.store
	l.flood("second", 1000, 50)
	for n := range 50 {
		marks.wantLeft(fmt.Sprint("key", n), quota-1)
		if notes.admits(fmt.Sprint("key", n), 0) {
			t.Errorf("note %d is gone", n)
		}
	}
}

func TestShadowsDoNotEvict(t *testing.T) {
	l := newLimit(t, open(t, Options{MaxKeys: 100}), "a", algorithm.SlidingLog)
	l.flood("caller", 100, 1)
	for n := range 1000 {
		left(t, l.store, l.step(fmt.Sprint("shadow", n), store.Shadow, 1))
	}
	if got := l.store.Evictions(); got != (store.Evictions{}) || l.store.Len() != 150 {
		t.Errorf("got %+v, with %d held", got, l.store.Len())
	}
}

func TestExpiredCountersMakeRoomFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimit(t, open(t, Options{MaxKeys: 100}), "a", algorithm.FixedWindow)
		l.rule.Period = time.Millisecond.Microseconds()
		for n := range 20 {
			l.flood(fmt.Sprint(n, "."), 100, 1)
			time.Sleep(time.Millisecond)
		}
		if got := l.store.Evictions(); got != (store.Evictions{}) {
			t.Errorf("got %+v", got)
		}
	})
}

// A snapshot may have no standings, and so nothing that says which counters are spent.
func TestFullSnapshotWithoutStandings(t *testing.T) {
	for _, floodUsed := range []int64{1, quota} {
		synctest.Test(t, func(t *testing.T) {
			l := newLimit(t, nil, "a", algorithm.FixedWindow)
			now := time.Now().UnixMicro()
			var records []byte
			for n := range 100 {
				used := floodUsed
				if n%10 == 9 {
					used = quota
				}
				counter := algorithm.Counter{State: algorithm.State{l.rule.WindowEnd(now), used}}
				records = appendRecord(records, l.table.ID, 0, []byte(strconv.Itoa(n)), &counter)
			}
			path := filepath.Join(t.TempDir(), "counters")
			if err := os.WriteFile(path, append([]byte(snapshotHeader), journal.Frame{Stamp: now, Records: records}.Encode()...), 0o600); err != nil {
				t.Fatal(err)
			}
			l.store = open(t, Options{MaxKeys: 100, Snapshot: path})
			l.flood("new", 1000, 2)
			for n := 9; n < 100; n += 10 {
				l.wantLeft(strconv.Itoa(n), 0)
			}
		})
	}
}

func TestLoweredCapIsReached(t *testing.T) {
	path := filepath.Join(t.TempDir(), "counters")
	l := newLimit(t, open(t, Options{Snapshot: path}), "a", algorithm.FixedWindow)
	l.flood("key", 1000, 1)
	l.admits("spent", quota)
	if err := l.store.Close(); err != nil {
		t.Fatal(err)
	}
	l.store = open(t, Options{MaxKeys: 100, Snapshot: path})
	l.flood("new", 1, 1)
	l.wantLeft("spent", 0)
	if l.store.Len() > 100 {
		t.Errorf("%d counters are held", l.store.Len())
	}
}

func TestConcurrentFloodStaysWithinItsSlack(t *testing.T) {
	const maxKeys, callers = minCapWithSlack, 4
	l := newLimit(t, open(t, Options{MaxKeys: maxKeys}), "a", algorithm.TokenBucket)
	l.admits("spent", quota)
	var flooding sync.WaitGroup
	for caller := range callers {
		flooding.Go(func() {
			for n := range 2 * maxKeys {
				step := l.step(fmt.Sprint(caller, ".", n), store.Enforce, int64(1+n%quota))
				err := l.store.Apply(t.Context(), step)
				if held := l.store.Len(); err != nil || !step.Admitted() || held > maxKeys+maxKeys/evictedPart+callers {
					t.Errorf("got %v and %+v, with %d held", err, step.Charges[0].Outcome, held)
					return
				}
			}
		})
	}
	flooding.Wait()
	l.wantLeft("spent", 0)
}

func TestStandingTakesNoRoom(t *testing.T) {
	if size := unsafe.Sizeof(slot{}); size != 104 {
		t.Errorf("a slot takes %d bytes", size)
	}
}
