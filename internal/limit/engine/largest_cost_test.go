package engine

import (
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/testenv"
)

func TestALeakyBucketRefusesAHugeCost(t *testing.T) {
	onBothStores(t, func(r *rig) {
		r.publish(`{name: paced, per: k, rate: 1000/s, algorithm: leaky_bucket, overrides: [{match: {k: fast}, rate: 2000/s}, {match: {k: bulk}, burst: 5000}]},
			{name: slow, match: {k: slow}, rate: 0.2/s, algorithm: leaky_bucket}`)
		send := func(key string, n int64) decision.Decision {
			return r.decide(decision.Request{Attributes: []string{"k", key}, Costs: cost("requests", n)})
		}
		testenv.Equal(r, "a cost of a million", send("a", 1_000_000).Reason, decision.CostTooLarge)
		testenv.Equal(r, "the delay after it", send("a", 1).Delay, 0)
		for key, largest := range map[string]int64{"b": 1000, "fast": 2000, "bulk": 5000, "slow": 1} {
			testenv.Equal(r, key+" above its largest cost", send(key, largest+1).Reason, decision.CostTooLarge)
			testenv.Equal(r, key+" at its largest cost", send(key, largest).Reason, decision.OK)
		}
		testenv.Equal(r, "the delay after a period's worth", send("b", 1).Delay, time.Second)
	})
}
