package engine

import (
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/testenv"
)

// contend offers each request that many times in each 50 ms, in turn, for 4 s.
func (r *rig) contend(requests []decision.Request, times ...int) []int {
	admitted := make([]int, len(requests))
	for range 80 {
		for i, request := range requests {
			admitted[i] += r.admitted(times[i], request)
		}
		r.pass(50 * time.Millisecond)
	}
	return admitted
}

func TestGuaranteeHoldsAgainstAHundredfoldNeighbour(t *testing.T) {
	onBothStores(t, func(r *rig) {
		r.publish("{name: a, rate: 100/s, guarantee: {per: tenant, rates: {acme: 20/s, globex: 20/s, idle: 10/s}}}")
		got := r.contend([]decision.Request{with("tenant", "globex"), with("tenant", "other"), with("tenant", "acme")}, 100, 100, 1)
		testenv.Equal(r, "acme", got[2], 80)
		// Its own 20 and the pool's 50, at once and for each second. An idle guarantee is not lent.
		testenv.Equal(r, "the floods", got[0]+got[1], 346)
		testenv.Equal(r, "acme and the pool, once the flood is over", r.admitted(100, with("tenant", "acme")), 23)
	})
}

func TestReserveHoldsAgainstAFloodOfFreeTraffic(t *testing.T) {
	onBothStores(t, func(r *rig) {
		r.publish("{name: a, rate: 100/s, reserve: [{match: {plan: paid}, share: 30%}]}")
		got := r.contend([]decision.Request{with("plan", "free"), with("plan", "paid")}, 200, 4)
		testenv.Equal(r, "paid", got[1], 320)
		testenv.Equal(r, "free", got[0], 70+79)
	})
}

func TestReservesRankInOrder(t *testing.T) {
	onBothStores(t, func(r *rig) {
		r.publish("{name: a, rate: 100/h, reserve: [{match: {plan: gold}, share: 10%}, {match: {plan: paid}, share: 30%}]}")
		testenv.Equal(r, "left for others", r.left(with()), "60")
		testenv.Equal(r, "others", r.admitted(200, with()), 60)
		testenv.Equal(r, "retry", r.decide(with()).RetryAfter, 36*time.Second)
		testenv.Equal(r, "paid", r.admitted(200, with("plan", "paid")), 30)
		testenv.Equal(r, "gold", r.admitted(200, with("plan", "gold")), 10)
	})
}

func TestRefundGoesToTheCounterThatPaid(t *testing.T) {
	onBothStores(t, func(r *rig) {
		r.publish("{name: a, unit: tokens, rate: 100/h, guarantee: {per: tenant, rates: {acme: 40/h}}}")
		acme := decision.Request{Attributes: []string{"tenant", "acme"}, Costs: cost("tokens", 30)}
		own, pooled := r.decide(acme), r.decide(acme)
		r.finish(pooled, used(10))
		testenv.Equal(r, "the pool", r.left(tokens(0)), "50")
		r.finish(own, used(0))
		testenv.Equal(r, "the pool again", r.left(tokens(0)), "50")
		testenv.Equal(r, "acme", r.admitted(9, acme), 2)
	})
}
