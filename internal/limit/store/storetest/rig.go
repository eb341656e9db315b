// Package storetest is the conformance suite that every store must pass.
//
// rig.go has the entry point and the helpers. model.go defines each rate algorithm in exact
// fractions, and properties.go compares stores with those models and with each other on random
// timelines. charges.go and tickets.go test fixed scenarios.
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

// Opener returns a store that runs on the given clock, which counts microseconds since the epoch.
// It must arrange for the store to be closed when the test ends.
type Opener func(t *testing.T, clock func() int64) store.Store

// These durations are in microseconds.
const (
	second = 1_000_000
	minute = 60 * second
	hour   = 60 * minute
	day    = 24 * hour
)

// Run runs the whole suite as subtests of t, each on a store of its own from open.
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

// start returns the instant at which each test begins. It is a midnight, so that every window
// begins there.
func start() int64 { return time.Date(2031, 3, 3, 0, 0, 0, 0, time.UTC).UnixMicro() }

func newRig(t *testing.T, open Opener) *rig {
	now := new(atomic.Int64)
	now.Store(start())
	return &rig{t, open(t, now.Load), now}
}

// sleep moves the store's clock by span, without waiting.
func (r *rig) sleep(span int64) { r.now.Add(span) }

// counter returns an enforced charge of 1, on a new counter that nothing else uses.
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

// as returns a copy of the charge with another mode and cost.
func as(c store.Charge, mode store.Mode, cost int64) store.Charge {
	c.Mode = mode
	c.Cost = cost
	return c
}

// under returns a copy of the charge with another rule.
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

// do applies the charges as one step with no ticket.
func (r *rig) do(charges ...store.Charge) *store.Step { return r.apply(store.Ticket{}, charges...) }

func (r *rig) outcome(c store.Charge) store.Outcome { return r.do(c).Charges[0].Outcome }

// wantLeft fails the test unless the charge's counter has exactly that much left.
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
	_, _ = rand.Read(id[:]) // rand.Read never fails
	return id
}

// open applies the charges as a step that opens a new ticket.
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
