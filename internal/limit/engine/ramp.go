package engine

import (
	"cmp"
	"context"
	"maps"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

// DefaultRamp is how long admissions are paced after an outage.
const DefaultRamp = 10 * time.Second

const (
	// The pace rises in rampSteps, since each new rule costs a bucket a little rounding.
	rampSteps = 10
	// Its burst is this many seconds of its rate, and at least leastPaceBurst requests.
	paceBurst, leastPaceBurst = 0.25, 10
	// leastPace, in requests a second, keeps a slow limit's callers from being held up for long.
	leastPace = 5
	// catchUp is the pace after the ramp, as a multiple of the rate. It uses up what the store
	// saved meanwhile, after which the limit holds the key back by itself.
	catchUp = 1.25
	// A key stays paced after the ramp until its pace has had room to spare for pressedFor.
	pressedFor = 3 * time.Second
	// A node tells of its ramp every tellEvery. That it has pressed keys stands through a restart.
	tellEvery, pressedSignal = 500 * time.Millisecond, 5 * time.Second
	// maxPressed and maxPaceRules bound what a node remembers.
	maxPressed, maxPaceRules = 100_000, 10_000
)

// ramp paces admissions after an outage, in which the store's buckets have refilled while callers
// piled up. The pace is a small bucket in the store beside each counter, charged in the same step.
// It therefore holds for the whole fleet, and a request that ends early leaves nothing to undo.
type ramp struct {
	length time.Duration
	// over is the return of the store whose ramp is known to have ended.
	over atomic.Pointer[time.Time]
	// joined is a return from before the node started, or the zero time. It is set once, at the start.
	joined time.Time
	// toldAt is when the node last raised the ramp's signals.
	toldAt time.Time
	// isBusy lets a decision skip the lock while pressed and homesFailed are empty.
	isBusy atomic.Bool

	mu sync.Mutex
	// pressed has the counters whose pace was nearly spent of late, and until when that counts.
	pressed map[store.Counter]time.Time
	// homesFailed has when each other region last refused a call, if that was within the ramp's length.
	homesFailed map[string]time.Time
	// rules and tables let charges share theirs, which a batch then sends once.
	rules  map[algorithm.Rule]*algorithm.Rule
	tables map[uint64]*store.Table
}

// rampLeft is zero unless the store has just come back. Only then does it read the clock.
func (e *Engine) rampLeft() time.Duration {
	if e.shared == nil {
		return 0
	}
	r := &e.fallback.ramp
	returned := cmp.Or(e.shared.Health().Returned, r.joined)
	if over := r.over.Load(); returned.IsZero() || over != nil && over.Equal(returned) {
		return 0
	}
	left := r.length - time.Since(returned)
	if left <= 0 {
		r.over.Store(new(returned))
	}
	return max(left, 0)
}

// joinRamp keeps a node that starts from releasing the bursts that other nodes, or its own last
// run, are holding back. It comes before the first decision.
func (e *Engine) joinRamp(stoppedInOutage bool) {
	r := &e.fallback.ramp
	ctx := context.Background()
	if r.length <= 0 || e.isStoreDown() {
		return
	}
	left := e.timeLeft(ctx, signalRamp)
	switch {
	case left == 0 && stoppedInOutage && e.shared.Health().Nodes <= 1:
		left = r.length
	case left < pressedFor && e.timeLeft(ctx, signalPressed) > 0:
		// That is long enough for the node to find out which keys press.
		left = pressedFor
	}
	if left > 0 {
		r.joined = time.Now().Add(min(left, r.length) - r.length)
	}
}

// tellOfRamp raises the signals that joinRamp reads.
func (e *Engine) tellOfRamp(ctx context.Context) {
	r := &e.fallback.ramp
	if e.shared == nil || e.isStoreDown() || time.Since(r.toldAt) < tellEvery {
		return
	}
	if left := e.rampLeft(); left > 0 {
		e.raise(ctx, signalRamp, left)
		r.toldAt = time.Now()
	}
	r.mu.Lock()
	isPressed := len(r.pressed) > 0
	r.mu.Unlock()
	if isPressed {
		e.raise(ctx, signalPressed, pressedSignal)
		r.toldAt = time.Now()
	}
}

// mayFlood leaves out what an outage does not refill, and count_if, whose charges mostly come back.
func mayFlood(l *policy.Limit, r *algorithm.Rule) bool {
	return r.Kind != algorithm.Permits && r.Kind != algorithm.LeakyBucket && !r.IsBudget() && len(l.CountIf) == 0
}

// addPace appends to the call's step a charge on the pace of each counter that needs one.
func (e *Engine) addPace(c *Call) {
	r := &e.fallback.ramp
	if e.rampLeft() == 0 && !r.isBusy.Load() {
		return
	}
	for i, a := range c.owners {
		charge := &c.step.Charges[i]
		if charge.Mode != store.Enforce || !mayFlood(a.Limit, charge.Rule) {
			continue
		}
		risen := float64(time.Since(e.returned(charge))) / float64(r.length)
		if risen >= 1 && !r.isPressed(store.Counter{Table: a.Limit.Table.ID, Key: charge.Key}) {
			continue
		}
		// A guarantee and its pool are tried as a pair, and so are their paces.
		if pace, isNeeded := e.paceOf(a.Limit, charge, risen); isNeeded || a.Own != nil {
			c.step.Charges = append(c.step.Charges, pace)
			c.paced = append(c.paced, i)
		}
	}
}

// returned is when the store with the charge's counter last came back, or the zero time.
func (e *Engine) returned(charge *store.Charge) time.Time {
	if e.isAbroad(charge) {
		r := &e.fallback.ramp
		r.mu.Lock()
		defer r.mu.Unlock()
		return r.homesFailed[charge.Table.Home()]
	}
	if e.shared == nil {
		return time.Time{}
	}
	return cmp.Or(e.shared.Returned(charge), e.fallback.ramp.joined)
}

// isAbroad reports whether another region keeps the charge's counter.
func (e *Engine) isAbroad(charge *store.Charge) bool {
	home := charge.Table.Home()
	return home != "" && home != e.regionName
}

// noteHomesFailed starts the ramp of the other regions that a refused call has counters in.
func (e *Engine) noteHomesFailed(c *Call) {
	r := &e.fallback.ramp
	for i := 0; r.length > 0 && i < len(c.step.Charges); i++ {
		if charge := &c.step.Charges[i]; e.isAbroad(charge) {
			r.mu.Lock()
			r.homesFailed[charge.Table.Home()] = time.Now()
			r.isBusy.Store(true)
			r.mu.Unlock()
		}
	}
}

// ownScope is that of a counter which Weir keeps for itself, in the same store as the table's.
func ownScope(beside *store.Table) store.Scope {
	if home := beside.Home(); home != "" {
		return store.HomeIn(home)
	}
	return store.Own
}

// paceOf gives the charge on a counter's pace. That is not needed where the counter has no larger burst itself.
func (e *Engine) paceOf(l *policy.Limit, charge *store.Charge, risen float64) (pace store.Charge, isNeeded bool) {
	whole := e.ownRule(charge)
	emergency := e.emergencyRule(l, charge)
	full := whole.PerSecond()
	cost := float64(max(charge.Cost, 1))
	rate := catchUp * full
	if risen < 1 {
		start := min(emergency.PerSecond()*float64(e.Nodes()*e.regionsSharing(l)), full)
		rate = start + (full-start)*math.Floor(risen*rampSteps)/rampSteps
	}
	rate = min(max(rate, leastPace*cost), algorithm.MaxAmount)
	rule := algorithm.NewBucket(algorithm.TokenBucket, int64(math.Round(rate)), time.Second.Microseconds())
	rule.Limit = int64(min(max(paceBurst*rate, leastPaceBurst*cost), algorithm.MaxAmount/2))
	isNeeded = !whole.Closed && (rule.Limit < whole.Limit || rate < full)

	pace = store.Charge{Key: charge.Key, Cost: charge.Cost, Otherwise: charge.Otherwise}
	if charge.Floor > 0 {
		pace.Floor = int64(float64(rule.Limit) * min(float64(charge.Floor)/float64(charge.Rule.Limit), 1))
		rule.Limit += pace.Floor
	}
	if charge.Slack > 0 {
		pace.Slack = rule.Limit / 2
	}
	pace.Table, pace.Rule = e.fallback.ramp.share(charge.Table, rule)
	return pace, isNeeded
}

func (r *ramp) share(paced *store.Table, rule algorithm.Rule) (*store.Table, *algorithm.Rule) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.rules == nil || len(r.rules)+len(r.tables) >= maxPaceRules {
		r.rules, r.tables = map[algorithm.Rule]*algorithm.Rule{}, map[uint64]*store.Table{}
	}
	if r.rules[rule] == nil {
		r.rules[rule] = new(rule)
	}
	if r.tables[paced.ID] == nil {
		r.tables[paced.ID] = store.NewTable(ownScope(paced), "pace", paced.Name)
	}
	return r.tables[paced.ID], r.rules[rule]
}

// takePace takes those charges off the step again. They last until the call's next use.
func (c *Call) takePace() []store.Charge {
	own := len(c.owners)
	pace := c.step.Charges[own:]
	c.step.Charges = c.step.Charges[:own]
	return pace
}

// applyPace notes the counters that press against their pace, and turns a refusal by the pace
// alone into one by the limits that it stands for.
func (e *Engine) applyPace(c *Call, pace []store.Charge) {
	if len(pace) == 0 || !c.step.Admitted() {
		return
	}
	isRefused := !(&store.Step{Charges: pace}).Admitted()
	c.degraded = c.degraded || isRefused
	for n, i := range c.paced {
		p := &pace[n]
		charge := &c.step.Charges[i]
		if !p.Outcome.Skipped && p.Outcome.Remaining < p.Floor+p.Rule.Limit/4+p.Cost {
			e.fallback.ramp.press(store.Counter{Table: c.owners[i].Limit.Table.ID, Key: charge.Key})
		}
		wait := p.Outcome.Wait
		if wait == algorithm.Never {
			wait = briefWait
		}
		if isRefused && wait != 0 {
			charge.Outcome.Wait = max(charge.Outcome.Wait, wait)
			charge.Outcome.Remaining = 0
			charge.Outcome.Skipped = false
		}
	}
}

func (r *ramp) press(name store.Counter) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pressed == nil {
		r.pressed = map[store.Counter]time.Time{}
	}
	if _, known := r.pressed[name]; known || len(r.pressed) < maxPressed {
		r.pressed[name] = time.Now().Add(pressedFor)
		r.isBusy.Store(true)
	}
}

func (r *ramp) isPressed(name store.Counter) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return time.Now().Before(r.pressed[name])
}

func (r *ramp) sweep() {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	maps.DeleteFunc(r.pressed, func(_ store.Counter, until time.Time) bool { return !now.Before(until) })
	maps.DeleteFunc(r.homesFailed, func(_ string, at time.Time) bool { return now.Sub(at) >= r.length })
	if len(r.pressed)+len(r.homesFailed) == 0 {
		r.pressed = nil
		r.isBusy.Store(false)
	}
}
