package weir

import (
	"testing"

	"github.com/weirhq/weir/internal/testenv"
)

func TestDecidingInMemoryAllocatesNothing(t *testing.T) {
	testenv.SkipWithRaceDetector(t, "sync.Pool drops what it is given")
	l := local(t, `{name: a, match: {path: "/r/{id}", ip: 2001:db8::/32}, per: [id, ip], rate: 5/h},
		{name: b, unit: tokens, per: user, rate: 1M/day}, {name: c, rate: 9/s, algorithm: sliding_window, shadow: true}`, Config{})
	ctx, user := t.Context(), t.Name()
	allocations := testing.AllocsPerRun(1000, func() {
		d, err := l.Allow(ctx, Request{
			Attrs: Attrs{"user", user, "path", "/r//7?x", "ip", "2001:DB8::1"}, Costs: []Cost{{Unit: "tokens", Amount: 5}}, Final: true,
		})
		defer d.Release()
		if err != nil || d.Limit != "a" {
			t.Fatalf("got %+v, %v", d, err)
		}
	})
	if allocations != 0 {
		t.Fatalf("a decision allocates %v times", allocations)
	}
}
