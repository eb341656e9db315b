package pace

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
)

// recordingStore notes the counter and the rule of each charge that takes a turn or a permit.
type recordingStore struct {
	store.Store
	charges []string
	hasKey  bool
}

func (s *recordingStore) Apply(ctx context.Context, step *store.Step) error {
	for _, c := range step.Charges {
		if r := c.Rule; c.Mode == store.Enforce && !step.Ticket.Action.Redeems() {
			s.hasKey = s.hasKey || c.Key != store.Charge{}.Key
			s.charges = append(s.charges, fmt.Sprintf("%s limit=%d period=%d rate=%d/%d",
				c.Table.Name, r.Limit, r.Period, r.Num, r.Den))
		}
	}
	return s.Store.Apply(ctx, step)
}

// Workers of different releases share these counters in Redis, so their names are a stored format.
func TestCountersKeepTheirStoredNames(t *testing.T) {
	for _, c := range []struct {
		queue, rate string
		want        []string
	}{
		{"orders", "", []string{
			"live:weir/queue:orders:permits:8e04703de3 limit=8 period=4000000 rate=0/0",
		}},
		{"orders", "2000/s", []string{
			"live:weir/queue:orders:permits:8e04703de3 limit=8 period=4000000 rate=0/0",
			"live:weir/queue:orders:rate:12656c8881 limit=3090528000000 period=100000 rate=1/500",
		}},
		{"orders", "60/min", []string{
			"live:weir/queue:orders:permits:8e04703de3 limit=8 period=4000000 rate=0/0",
			"live:weir/queue:orders:rate:12656c8881 limit=1545264000 period=100000 rate=1/1000000",
		}},
		{"orders", "100M/s", []string{
			"live:weir/queue:orders:permits:8e04703de3 limit=8 period=4000000 rate=0/0",
			"live:weir/queue:orders:rate:12656c8881 limit=1000000000000000 period=100000 rate=100/1",
		}},
		{"orders", "0.2/s", []string{
			"live:weir/queue:orders:permits:8e04703de3 limit=8 period=4000000 rate=0/0",
			"live:weir/queue:orders:0.2:rate:12656c8881 limit=309052800 period=100000 rate=1/5000000",
		}},
		{"route.chat", "1/day", []string{
			"live:weir/queue:route.chat:permits:8e04703de3 limit=8 period=4000000 rate=0/0",
			"live:weir/queue:route.chat:1.15741e-05:rate:12656c8881 limit=17885 period=100000 rate=1/86400000000",
		}},
	} {
		counters, err := memory.Open(memory.Options{})
		if err != nil {
			t.Fatal(err)
		}
		recorded := &recordingStore{Store: counters}
		p, err := New(Options{Queue: c.queue, Rate: c.rate, Concurrency: 8, Store: recorded})
		if err != nil {
			t.Fatal(err)
		}
		if release, ok := p.TakePermit(t.Context()); ok {
			release()
		}
		p.TakeTurns(t.Context(), 1)
		p.Close()
		_ = counters.Close()
		if recorded.hasKey {
			t.Errorf("%s at %q charged a counter whose key is not empty", c.queue, c.rate)
		}
		if !slices.Equal(recorded.charges, c.want) {
			t.Errorf("%s at %q charged %#q, want %#q", c.queue, c.rate, recorded.charges, c.want)
		}
	}
}
