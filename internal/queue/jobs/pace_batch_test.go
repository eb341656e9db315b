package jobs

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
		p, err := newPacer("orders", &WorkOptions{Rate: rate, Concurrency: 1}, counters)
		if err != nil {
			t.Fatal(err)
		}
		if first, _ := p.reserve(t.Context(), 1000); first.IsZero() {
			t.Errorf("at %s, a batch of 1,000 got no turn", rate)
		}
		p.close()
		_ = counters.Close()
	}
}
