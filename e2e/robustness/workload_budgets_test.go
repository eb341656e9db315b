package robustness

import (
	"maps"
	"slices"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
	"github.com/weirhq/weir/internal/testenv"
)

// spenders keeps opening budgets, so that each fault meets some that are new, part-spent, spent and
// long untouched. Some go through one node only. Some costs are estimates, and are refunded in part.
func spenders(d *driver) {
	type account struct {
		key  string
		home *node
	}
	var accounts []account
	for turn := 0; d.sleep(30 * time.Millisecond); turn++ {
		if turn%15 == 0 {
			accounts = append(accounts, account{d.newKey("spender"), pick(d.Rand, nil, d.anyNode())})
		}
		a := pick(d.Rand, accounts[max(len(accounts)-pick(d.Rand, 3, 60), 0):]...)
		via := d.anyNode()
		if a.home != nil && d.IntN(8) > 0 {
			via = a.home
		}
		cost := 1 + d.IntN(pick(d.Rand, 1, 3, 50, 300))
		refund := d.IntN(cost + 1)
		finisher := d.anyNode()
		workTime := time.Duration(d.IntN(3000)) * time.Millisecond
		switch d.IntN(8) {
		case 0:
			d.start(func() { via.peek(a.key) })
		case 1, 2:
			d.start(func() {
				if check := via.spend(a.key, cost, true); check.ticket != "" && d.sleep(workTime) {
					finisherOf(check, via, finisher).finish(check, refund)
				}
			})
		default:
			d.start(func() { via.spend(a.key, cost, false) })
		}
	}
}

// finisherOf returns the other node, unless the ticket is from an outage. Only its own node takes that.
func finisherOf(check decision, own, other *node) *node {
	if check.Degraded {
		return own
	}
	return other
}

// spentBudget spends a whole budget through one node, and then keeps asking all of them for a little more.
func spentBudget(d *driver) {
	for d.ctx.Err() == nil {
		key := d.newKey("spent")
		d.anyNode().spend(key, budgetSize, false)
		for turn := 0; turn < 250 && d.sleep(50*time.Millisecond); turn++ {
			via := d.anyNode()
			cost := 1 + d.IntN(3)
			d.start(func() { via.spend(key, cost, false) })
		}
	}
}

// trickle charges a budget that never runs out, so that every missing or doubled charge shows.
func trickle(d *driver) {
	var key string
	for turn := 0; d.sleep(100 * time.Millisecond); turn++ {
		if turn%20 == 0 {
			key = d.newKey("trickle")
		}
		via := d.anyNode()
		current := key
		d.start(func() { via.spend(current, 1, false) })
	}
}

// stampede asks every node at once for most of a new budget.
func stampede(d *driver) {
	for d.sleep(700 * time.Millisecond) {
		key := d.newKey("stampede")
		for _, n := range d.fleet.nodes {
			d.start(func() { n.spend(key, budgetSize*9/10, false) })
		}
	}
}

// resets charges a budget through every node, resets it, and charges it again. So a reset that is undone
// shows, and so does one that is carried out twice. It stays under the 100 orders that may stand at once.
func resets(d *driver) {
	for d.ctx.Err() == nil {
		key := d.newKey("reset")
		admin := d.anyNode()
		if admin.role == follower {
			admin = d.fleet.nodes[0]
		}
		via := d.anyNode()
		workTime := time.Duration(d.IntN(3000)) * time.Millisecond
		d.start(func() {
			for _, n := range d.fleet.nodes {
				n.spend(key, budgetSize/len(d.fleet.nodes), false)
			}
			if d.sleep(workTime) {
				admin.reset(key)
				via.spend(key, 7, false)
			}
		})
		d.sleep(3500 * time.Millisecond)
	}
}

// readBudgets gets an exact reading of every budget that the run has used.
func (f *fleet) readBudgets() {
	keys := map[string]bool{}
	for _, call := range f.recorder.history().Calls {
		if call.Limit == budget && call.Op == history.Check {
			keys[call.Key] = true
		}
	}
	for i, key := range slices.Sorted(maps.Keys(keys)) {
		testenv.Eventually(f.t, "an exact answer for "+key, func() bool {
			reading := f.nodes[i%len(f.nodes)].peek(key)
			return reading.Exact()
		})
	}
}
