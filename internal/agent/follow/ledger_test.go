package follow

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
)

func oneCall(tenant string) fleet.Usage {
	return fleet.Usage{UsageKey: fleet.UsageKey{Tenant: tenant}, UsageCounts: fleet.UsageCounts{Calls: 1}}
}

func TestUsageOutlastsAnOutageAndARestart(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.control.do(func() { r.control.down = true })
		for range 2 {
			for i := range 1500 {
				r.AddUsage(oneCall(fmt.Sprint(i)))
			}
			r.pass(10 * time.Second)
			r.AddUsage(oneCall("last"))
			r.restart()
		}
		r.control.do(func() { r.control.down = false })
		r.pass(time.Minute)
		r.restart()
		r.pass(time.Minute)
		r.control.do(func() {
			if r.control.calls != 3002 {
				r.Errorf("the control plane heard of %d calls", r.control.calls)
			}
		})
	})
}

func TestALedgerIsBoundedAndLosesNoCall(t *testing.T) {
	l, long := openLedger("", "s", nil, slog.New(slog.DiscardHandler)), strings.Repeat("é", 2000)
	l.add(oneCall(long + "a"))
	l.add(oneCall(long + "b"))
	for tenant := range l.open {
		if len(l.open) != 2 || len(tenant.Tenant) > maxTenantSize {
			t.Fatal(l.open)
		}
	}
	for i := range maxOpenRows + 8 {
		l.add(oneCall(fmt.Sprint(i)))
	}
	if rest := l.open[fleet.UsageKey{Tenant: fleet.Others, Model: fleet.Others}]; len(l.open) != maxOpenRows+1 || rest.Calls != 10 {
		t.Fatal(len(l.open), rest)
	}
}

// opener returns a function that opens the ledger of one more run in dir.
func opener(t *testing.T, dir string) func(source string) *ledger {
	return func(source string) *ledger {
		files := newOutbox(func(err error) { t.Error(err) })
		defer files.open()
		l := openLedger(dir, source, files, slog.New(slog.DiscardHandler))
		t.Cleanup(l.log.syncing.Wait)
		return l
	}
}

func TestCallsOutliveALedgerThatIsKilled(t *testing.T) {
	dir := t.TempDir()
	open := opener(t, dir)
	summary := func(l *ledger) (text string) {
		for _, batch := range l.waiting {
			var calls int64
			for _, row := range batch.Rows {
				calls += row.Calls
			}
			text += fmt.Sprintf("%s%d:%d ", batch.Source, batch.Number, calls)
		}
		return text
	}
	killed := open("a")
	killed.add(oneCall("sealed"))
	killed.makeBatches(true)
	for i := range 3000 {
		killed.add(oneCall(fmt.Sprint(i % 1500)))
	}
	// The second run is killed too, before it has delivered anything.
	for _, source := range []string{"b", "c"} {
		if got := summary(open(source)); got != "a1:1 a2:2000 a3:1000 " {
			t.Errorf("run %s has the batches %s", source, got)
		}
	}
	last := open("d")
	last.delivered(last.waiting)
	if left, _ := os.ReadDir(filepath.Join(dir, ledgerName)); len(left) > 0 {
		t.Errorf("after delivery there are still %v", left)
	}
}

func TestACallThatIsReportedAgainAfterACrashCountsOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		open := opener(t, t.TempDir())
		report := func(l *ledger, ids ...string) {
			for _, id := range ids {
				call := oneCall(id)
				call.Call = id
				l.add(call)
			}
		}
		crashed := open("a")
		report(crashed, "old")
		crashed.makeBatches(false)
		crashed.delivered(crashed.next())
		time.Sleep(keepLogFor)
		report(crashed, "delivered")
		crashed.makeBatches(false)
		crashed.delivered(crashed.next())
		report(crashed, "logged", "")

		next := open("b")
		if len(next.recovered) != 2 {
			t.Errorf("the logs that were kept have the calls %v", next.recovered)
		}
		report(next, "delivered", "logged", "in flight", "")
		if len(next.open) != 2 || next.open[oneCall("in flight").UsageKey].Calls != 1 {
			t.Errorf("the next run counts %v", next.open)
		}
	})
}

// slowDisk holds each sync until the test lets it end.
type slowDisk struct {
	// results ends the sync in progress.
	results chan error
	// synced holds the content that the file had when the last successful sync began.
	synced []byte
}

func (d *slowDisk) sync(file *os.File) error {
	content, readErr := os.ReadFile(file.Name())
	_, closedErr := file.Stat()
	err := errors.Join(<-d.results, readErr, closedErr)
	if err == nil {
		d.synced = content
	}
	return err
}

// endSync lets the sync in progress end with err, and reports whether there was one.
func (d *slowDisk) endSync(err error) bool {
	synctest.Wait()
	defer synctest.Wait()
	select {
	case d.results <- err:
		return true
	default:
		return false
	}
}

// callsAfterPowerCut counts the calls that a new ledger finds in what was synced.
func (d *slowDisk) callsAfterPowerCut(t *testing.T) (calls int64) {
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "log"+callLogSuffix), d.synced, 0o600); err != nil {
		t.Fatal(err)
	}
	batches, _ := readCallLogs(dir, slog.New(slog.DiscardHandler))
	for _, batch := range batches {
		for _, row := range batch.Rows {
			calls += row.Calls
		}
	}
	return calls
}

func openOnSlowDisk(t *testing.T, onError func(error)) (*ledger, *slowDisk) {
	disk := &slowDisk{results: make(chan error)}
	l := openLedger(t.TempDir(), "s", newOutbox(onError), slog.New(slog.DiscardHandler))
	l.log.syncFile = disk.sync
	return l, disk
}

func TestCallsAreSyncedAtOnceAndWaitForNoSync(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, disk := openOnSlowDisk(t, func(err error) { t.Error(err) })
		l.add(oneCall("first"))
		synctest.Wait()
		for range 100 {
			l.add(oneCall("during the first sync"))
		}
		// The outbox is not open, so no batch is written, and the log is the only copy on disk.
		file := l.log.file
		l.makeBatches(true)
		for _, want := range []int64{1, 101} {
			if !disk.endSync(nil) {
				t.Fatalf("no sync began for call %d", want)
			}
			if got := disk.callsAfterPowerCut(t); got != want {
				t.Errorf("a power cut leaves %d calls, want %d", got, want)
			}
		}
		if disk.endSync(nil) {
			t.Error("a sync began with nothing to sync")
		}
		if _, err := file.Stat(); !errors.Is(err, os.ErrClosed) {
			t.Errorf("the log is not closed after its last sync: %v", err)
		}
	})
}

func TestAFailedSyncIsReportedAndStopsNoLogging(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var reported error
		l, disk := openOnSlowDisk(t, func(err error) { reported = err })
		defer l.log.close()
		broken := errors.New("the disk is broken")
		l.add(oneCall("first"))
		disk.endSync(broken)
		if !errors.Is(reported, broken) {
			t.Errorf("the reported error is %v", reported)
		}
		l.add(oneCall("second"))
		disk.endSync(nil)
		if got := disk.callsAfterPowerCut(t); got != 2 {
			t.Errorf("a power cut leaves %d calls", got)
		}
	})
}
