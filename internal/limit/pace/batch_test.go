package pace

import (
	"testing"

	"github.com/weirhq/weir/internal/limit/store/memory"
)

func TestABatchMayTakeMoreTurnsThanAPeriodHas(t *testing.T) {
	for _, rate := range []string{"1/day", "2/s", "100M/s"} {
		counters, err := memory.Open(memory.Options{})
		if err != nil {
			t.Fatal(err)
		}
		p, err := New(Options{Queue: "orders", Rate: rate, Concurrency: 1, Store: counters})
		if err != nil {
			t.Fatal(err)
		}
		if first, _ := p.TakeTurns(t.Context(), 1000); first.IsZero() {
			t.Errorf("at %s, a batch of 1,000 got no turn", rate)
		}
		p.Close()
		_ = counters.Close()
	}
}
