package follow

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/fleet"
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
