package memory

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/storetest"
)

func open(t *testing.T, options Options) *Store {
	t.Helper()
	s, err := Open(options)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := s.Close(); err != nil {
			t.Error(err)
		}
	})
	return s
}

func TestConformance(t *testing.T) {
	storetest.Run(t, func(t *testing.T, clock func() int64) store.Store { return open(t, Options{Clock: clock}) })
}

func charge(kind algorithm.Kind, period time.Duration, key int, mode store.Mode, cost int64) *store.Step {
	c := store.Charge{
		Table: store.NewTable(store.Live, kind.String(), ""),
		Rule:  &algorithm.Rule{Kind: kind, Limit: 10, Period: period.Microseconds()},
		Mode:  mode, Cost: cost,
	}
	c.Key.Set([]byte(strconv.Itoa(key)))
	return &store.Step{Charges: []store.Charge{c}}
}

func left(t *testing.T, s *Store, step *store.Step) int64 {
	t.Helper()
	if err := s.Apply(context.Background(), step); err != nil {
		t.Fatal(err)
	}
	return step.Charges[0].Outcome.Remaining
}

func TestIdleCountersAreReclaimed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := open(t, Options{})
		for key := range 5000 {
			left(t, s, charge(algorithm.SlidingLog, time.Duration(1+key%2*3600)*time.Second, key, store.Enforce, 3))
		}
		time.Sleep(12 * time.Second)
		synctest.Wait()
		if s.Len() != 2500 {
			t.Errorf("%d counters are held, want the 2500 in use", s.Len())
		}
		for key := 1; key < 5000; key += 2 {
			if got := left(t, s, charge(algorithm.SlidingLog, 3601*time.Second, key, store.Peek, 0)); got != 7 {
				t.Fatalf("key %d has %d left after a sweep, want 7", key, got)
			}
		}
	})
}

const month = 30 * 24 * time.Hour

// crashCopy is what kill -9 would leave, less the last cut bytes.
func crashCopy(t *testing.T, path string, cut int) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	path = filepath.Join(t.TempDir(), "copy")
	if err := os.WriteFile(path, data[:len(data)-cut], 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestSnapshot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "counters")
		s := open(t, Options{Snapshot: path})
		want := func(s *Store, n int64) {
			t.Helper()
			for _, kind := range []algorithm.Kind{algorithm.FixedWindow, algorithm.SlidingLog} {
				if got := left(t, s, charge(kind, month, 1, store.Peek, 0)); got != n {
					t.Errorf("%v has %d left, want %d", kind, got, n)
				}
			}
		}
		spend := func(ticket store.Ticket, mode store.Mode) {
			step := charge(algorithm.FixedWindow, month, 1, mode, 2)
			step.Charges, step.Ticket = append(step.Charges, charge(algorithm.SlidingLog, month, 1, mode, 2).Charges...), ticket
			left(t, s, step)
		}
		for range 3 {
			spend(store.Ticket{}, store.Enforce)
			time.Sleep(upkeepEvery)
			synctest.Wait()
		}
		want(open(t, Options{Snapshot: crashCopy(t, path, 0)}), 4)
		for cut := 1; cut < 60; cut += 7 {
			want(open(t, Options{Snapshot: crashCopy(t, path, cut)}), 6)
		}

		spend(store.Ticket{Action: store.Open, ID: store.TicketID{1}, Life: 1e9}, store.Enforce)
		if err := s.Close(); err != nil {
			t.Fatal(err)
		}
		s = open(t, Options{Snapshot: path})
		want(s, 2)
		spend(store.Ticket{Action: store.Finish, ID: store.TicketID{1}}, store.Refund)
		want(s, 4)
	})
}

func TestSnapshotStaysInProportion(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "counters")
		s := open(t, Options{Snapshot: path})
		for range 100 {
			for key := range 1000 {
				left(t, s, charge(algorithm.FixedWindow, month, key, store.Force, 1))
			}
			time.Sleep(upkeepEvery)
			synctest.Wait()
			if info, err := os.Stat(path); err != nil || info.Size() > 2<<20 {
				t.Fatalf("the snapshot of 1000 counters is %+v, %v", info, err)
			}
		}
	})
}

func TestDamagedSnapshotIsRefusedAndKept(t *testing.T) {
	path := filepath.Join(t.TempDir(), "counters")
	s := open(t, Options{Snapshot: path})
	left(t, s, charge(algorithm.FixedWindow, month, 1, store.Enforce, 1))
	if err := s.Close(); err != nil {
		t.Fatal(err)
	}
	data, _ := os.ReadFile(path)
	for i := range data {
		damaged := []byte(string(data))
		damaged[i] ^= 0x40
		if err := os.WriteFile(path, damaged, 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := Open(Options{Snapshot: path}); err == nil || !strings.Contains(err.Error(), "move the file away") {
			t.Fatalf("byte %d is damaged: %v", i, err)
		}
		if kept, _ := os.ReadFile(path); string(kept) != string(damaged) {
			t.Fatal("the damaged file was changed")
		}
	}
}

func TestFailedSaveIsReportedAndRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "counters")
		failures := make(chan error, 10)
		s := open(t, Options{Snapshot: path, OnSaveError: func(err error) { failures <- err }})
		if err := os.Mkdir(path+".new", 0o700); err != nil {
			t.Fatal(err)
		}
		left(t, s, charge(algorithm.FixedWindow, month, 1, store.Enforce, 3))
		if <-failures == nil {
			t.Fatal("a failed save was reported without its error")
		}
		if err := os.Remove(path + ".new"); err != nil {
			t.Fatal(err)
		}
		time.Sleep(upkeepEvery)
		synctest.Wait()
		restored := open(t, Options{Snapshot: crashCopy(t, path, 0)})
		if got := left(t, restored, charge(algorithm.FixedWindow, month, 1, store.Peek, 0)); got != 7 {
			t.Errorf("%d left, want 7", got)
		}
	})
}
