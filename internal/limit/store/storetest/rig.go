// Package storetest is the one suite that every store must pass.
package storetest

import (
	"context"
	"crypto/rand"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// Opener returns a store that runs on the given clock, and closes it with the test.
type Opener func(t *testing.T, clock func() int64) store.Store

// Microseconds.
const (
	second = 1_000_000
	minute = 60 * second
	hour   = 60 * minute
	day    = 24 * hour
)

// Run tests a store.
func Run(t *testing.T, open Opener) {
	for name, test := range map[string]func(*rig){
		"ExactFractions":    testExactFractions,
		"RefundsMintNone":   testRefundsMintNothing,
		"AllOrNothing":      testAllOrNothing,
		"Modes":             testModes,
		"FloorAndOtherwise": testFloorAndOtherwise,
		"LargestCost":       testLargestCost,
		"RateEdits":         testRateEdits,
		"ClockStepsBack":    testClockStepsBack,
		"Calendar":          testCalendar,
		"FullLog":           testFullLog,
		"DebtSaturates":     testDebtSaturates,
		"InOrder":           testInOrder,
		"Concurrent":        testConcurrent,
		"TicketLife":        testTicketLife,
		"RefundAndDebt":     testRefundAndDebt,
		"Permits":           testPermits,
		"TryAndUndo":        testTryAndUndo,
		"Partial":           testPartial,
		"Reset":             testReset,
		"Notes":             testNotes,
	} {
		t.Run(name, func(t *testing.T) { test(newRig(t, open)) })
	}
}

// rig is a store on a clock that the test moves.
type rig struct {
	*testing.T
	store store.Store
	now   *atomic.Int64
}

// start is a midnight, so that every window begins there.
func start() int64 { return time.Date(2031, 3, 3, 0, 0, 0, 0, time.UTC).UnixMicro() }

func newRig(t *testing.T, open Opener) *rig {
	now := new(atomic.Int64)
	now.Store(start())
	return &rig{t, open(t, now.Load), now}
}

func (r *rig) sleep(span int64) { r.now.Add(span) }

// counter is a charge of 1 on a counter that nothing else uses.
func counter(rule algorithm.Rule) store.Charge {
	c := store.Charge{Table: store.NewTable(store.Live, rand.Text(), ""), Rule: &rule, Cost: 1}
	c.Key.Set([]byte("key"))
	return c
}

func tokenBucket(n, period, burst int64) algorithm.Rule {
	rule := algorithm.NewBucket(algorithm.TokenBucket, n, period)
	rule.Limit = burst
	return rule
}

func leakyBucket(n, period, maxWait int64) algorithm.Rule {
	rule := algorithm.NewBucket(algorithm.LeakyBucket, n, period)
	rule.Limit = n
	rule.Period = maxWait
	return rule
}

func window(kind algorithm.Kind, n, period int64) algorithm.Rule {
	return algorithm.Rule{Kind: kind, Limit: n, Period: period}
}

// allowing returns a rule of each rate algorithm that admits n at once.
func allowing(n, period int64) []algorithm.Rule {
	var rules []algorithm.Rule
	for _, kind := range rateKinds {
		rules = append(rules, specOf(kind).allowing(n, period))
	}
	return rules
}

func as(c store.Charge, mode store.Mode, cost int64) store.Charge {
	c.Mode = mode
	c.Cost = cost
	return c
}

func under(c store.Charge, rule algorithm.Rule) store.Charge {
	c.Rule = &rule
	return c
}

func (r *rig) apply(ticket store.Ticket, charges ...store.Charge) *store.Step {
	step := &store.Step{Charges: charges, Ticket: ticket}
	if err := r.store.Apply(context.Background(), step); err != nil {
		r.Errorf("apply: %v", err)
	}
	return step
}

func (r *rig) do(charges ...store.Charge) *store.Step { return r.apply(store.Ticket{}, charges...) }

func (r *rig) outcome(c store.Charge) store.Outcome { return r.do(c).Charges[0].Outcome }

func (r *rig) wantLeft(c store.Charge, want int64) {
	r.Helper()
	if got := r.outcome(as(c, store.Peek, 0)).Remaining; got != want {
		r.Errorf("%v has %d left, want %d", c.Rule.Kind, got, want)
	}
}

func equal[T comparable](r *rig, what string, got, want T) {
	r.Helper()
	if got != want {
		r.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

func newTicketID() (id store.TicketID) {
	_, _ = rand.Read(id[:]) // it never fails
	return id
}

func (r *rig) open(life int64, charges ...store.Charge) (id store.TicketID, admitted bool) {
	id = newTicketID()
	return id, r.apply(store.Ticket{Action: store.Open, ID: id, Life: life}, charges...).Admitted()
}

func (r *rig) finish(id store.TicketID, charges ...store.Charge) store.TicketStatus {
	return r.apply(store.Ticket{Action: store.Finish, ID: id, Life: minute}, charges...).Ticket.Found
}

func (r *rig) renew(id store.TicketID, life int64, charges ...store.Charge) store.TicketStatus {
	return r.apply(store.Ticket{Action: store.Renew, ID: id, Life: life}, charges...).Ticket.Found
}
