package follow

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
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

func TestCallsOutliveALedgerThatIsKilled(t *testing.T) {
	dir := t.TempDir()
	open := func(source string) *ledger {
		files := newOutbox(func(err error) { t.Error(err) })
		defer files.open()
		return openLedger(dir, source, files, slog.New(slog.DiscardHandler))
	}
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
