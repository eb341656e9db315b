package region

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weirhq/weir/internal/limit/policy"
)

// edit gives a region's only node the world's policy, by a reload or a restart.
func (w *world) edit(region int, old *policy.Policy, restart bool) {
	if restart {
		w.nodes[region][0] = w.newNode(region)
	} else {
		w.nodes[region][0].SetPolicy(w.policy, []*policy.Policy{old}, nil)
	}
}

// The regions are cut off from each other, so each admits its own share and no loan.
func TestEditedSharesNeverPassTheLimit(t *testing.T) {
	for _, quota := range []string{"rate: 1000/min", "rate: 100/s", "rate: 1000/min, algorithm: fixed_window", "rate: 100/s, algorithm: fixed_window"} {
		for _, restart := range []bool{false, true} {
			t.Run(fmt.Sprint(quota, ", restart ", restart), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					old := limitWithShares(t, quota, halves)
					w := (&world{T: t, policy: old, loss: 1}).start(1)
					w.offer(7*time.Second, 100, 100)
					w.policy = limitWithShares(t, quota, "eu: 75%, us: 25%")
					w.edit(0, old, restart)
					w.offer(2*time.Second, 100, 100)
					w.edit(1, old, restart)
					w.offer(5*time.Second, 100, 100)
					// A node that starts during the wait takes it up from the store.
					w.edit(0, nil, true)
					w.offer(5*time.Second, 100, 100)

					time.Sleep(3 * time.Minute)
					for region, share := range []int64{75, 25} {
						cost := w.policy.Limits[0].Quota.Rule.Limit * share / 100
						if w.admits(region, cost+1) || !w.admits(region, cost) {
							t.Errorf("%s has not come to its share of %d", regionNames[region], cost)
						}
					}
				})
			})
		}
	}
}

func TestEditedSharesStrandNoneOfABudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old := limitWithShares(t, "rate: 1000/day", halves)
		w := (&world{T: t, policy: old}).start(1)
		spent := total(w.offer(10*time.Second, 0, 40))
		w.policy = limitWithShares(t, "rate: 1000/day", "eu: 80%, us: 20%")
		w.edit(0, old, false)
		w.edit(1, old, false)
		spent += total(w.offer(10*time.Second, 100, 0))
		if spent != 1000 {
			t.Errorf("%d passed", spent)
		}
	})
}
