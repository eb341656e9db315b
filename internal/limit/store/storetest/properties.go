package storetest

import (
	"fmt"
	"math/big"
	"math/rand/v2"
	"testing"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// randomRate returns an amount and a period. It favours large amounts, whose products overflow a
// double.
func randomRate(random *rand.Rand) (n, period int64) {
	n = pick[int64](random, 1, 2, 7, 17, 1500, 100_000, 3_000_001, 999_999_937, 899_999_999_999_999)
	period = pick[int64](random, 1000, second, 7*second+1, 30*second, hour, 30*day, 366*day)
	return n, period
}

// testExactFractions compares a store's verdict, wait, delay and remainder with the models'. Its
// timelines often land on, or just before, the instant at which a denied cost should fit.
func testExactFractions(r *rig) {
	for seed := range uint64(250) {
		random := rand.New(rand.NewPCG(seed, 1))
		kind := rateKinds[seed%uint64(len(rateKinds))]
		n, period := randomRate(random)
		rule, m := specOf(kind).random(random, n, period)
		c := counter(rule)
		r.now.Store(start() + random.Int64N(period))
		var cost, wait int64
		for step := range 40 {
			if wait > 0 && random.IntN(2) == 0 {
				r.sleep(wait - random.Int64N(2))
			} else {
				r.sleep(pick(random, 0, 1, random.Int64N(period/n+2), random.Int64N(period/4), random.Int64N(period)))
				cost = pick(random, 1, 1, 1+random.Int64N(n/8+1), 1+random.Int64N(n), n+random.Int64N(2))
			}
			now := r.now.Load()
			want := store.Outcome{Wait: modelWait(m, now, cost)}
			wait = want.Wait
			if wait == 0 {
				want.Charged = true
				want.Delay = m.take(now, cost)
			}
			got := r.outcome(as(c, store.Enforce, cost))
			want.Remaining = modelLeft(m, now, n)
			want.Reset = got.Reset
			if got != want {
				r.Fatalf("seed %d step %d: cost %d under %+v\n got %+v\nwant %+v", seed, step, cost, rule, got, want)
			}
			if kind != algorithm.LeakyBucket && !m.fits(now+got.Reset, rule.Limit) {
				r.Fatalf("seed %d step %d: %v is not whole again after its reset", seed, step, kind)
			}
		}
	}
}

// modelLeft returns what a store should report as remaining. For a leaky bucket, that is the number
// of free turns.
func modelLeft(m model, now, limit int64) int64 {
	leaky, ok := m.(*leakyModel)
	if !ok {
		return modelRemaining(m, now, limit)
	}
	slack := sub(whole(now+leaky.maxWait), larger(leaky.nextFree, whole(now)))
	if slack.Sign() < 0 {
		return 0
	}
	turns := new(big.Rat).Quo(slack, leaky.interval)
	return 1 - roundUp(turns.Neg(turns))
}

// testRefundsMintNothing checks that refunds never create allowance. It replays each history in a
// model as if the true costs had been known from the start. A token bucket may be stricter than
// that model but never looser, and a window must match it.
func testRefundsMintNothing(r *rig) {
	const n, period = 100, 10 * second
	// The token bucket's refund is the hardest to get right, so that kind is drawn twice as often.
	kinds := []algorithm.Kind{algorithm.TokenBucket, algorithm.TokenBucket}
	for _, kind := range rateKinds {
		if kind.IsWindow() {
			kinds = append(kinds, kind)
		}
	}
	for seed := range uint64(80) {
		random := rand.New(rand.NewPCG(seed, 2))
		kind := pick(random, kinds...)
		c := counter(specOf(kind).allowing(n, period))
		var history []admission
		var tickets []store.TicketID
		finished := map[int]bool{}
		for step := range 60 {
			r.sleep(pick(random, 0, random.Int64N(second/10), random.Int64N(3*second)))
			i := random.IntN(2*len(history) + 1)
			if i < len(history) {
				back := pick(random, history[i].cost, random.Int64N(history[i].cost+1))
				r.finish(tickets[i], as(c, store.Refund, back))
				if !finished[i] {
					finished[i] = true
					history[i].cost -= back
				}
			} else {
				cost := 1 + random.Int64N(60)
				if id, admitted := r.open(hour, as(c, store.Enforce, cost)); admitted {
					history = append(history, admission{r.now.Load(), cost})
					tickets = append(tickets, id)
				}
			}
			var hindsight model = &tokenModel{rate: ratio(n, period), burst: whole(n), level: whole(0)}
			if kind.IsWindow() {
				_, hindsight = specOf(kind).random(random, n, period)
			}
			for _, a := range history {
				hindsight.take(a.at, a.cost)
			}
			got := r.outcome(as(c, store.Peek, 0)).Remaining
			most := modelRemaining(hindsight, r.now.Load(), n)
			if got > most || got < most && kind != algorithm.TokenBucket {
				r.Fatalf("seed %d step %d: %v has %d left, and hindsight gives %d", seed, step, kind, got, most)
			}
		}
	}
}

// Compare sends two stores the same random steps, with many modes, ticket actions and changes of
// rate. It fails the test unless their results agree to the microsecond.
func Compare(t *testing.T, openOne, openOther Opener) {
	one := newRig(t, openOne)
	other := &rig{t, openOther(t, one.now.Load), one.now}
	for seed := range uint64(120) {
		random := rand.New(rand.NewPCG(seed, 3))
		n, period := randomRate(random)
		period = min(period, 30*day)
		one.now.Store(max(one.now.Load()%(start()+3650*day), start()))
		var counters []store.Charge
		for _, rule := range append(allowing(1, period), window(algorithm.Permits, 3, period)) {
			counters = append(counters, counter(rule))
		}
		var opened []*store.Step
		for i := range 60 {
			one.sleep(pick(random, 0, 1, random.Int64N(period/16), random.Int64N(period/2)))
			step := randomStep(random, counters, n, period)
			if len(opened) > 0 && random.IntN(3) == 0 {
				step = randomRedemption(random, pick(random, opened...), period)
			} else if step.Ticket.Action == store.Open {
				opened = append(opened, step)
			}
			a := one.apply(step.Ticket, append([]store.Charge(nil), step.Charges...)...)
			b := other.apply(step.Ticket, append([]store.Charge(nil), step.Charges...)...)
			if describe(a) != describe(b) {
				t.Fatalf("seed %d step %d:\n%s\n%s", seed, i, describe(a), describe(b))
			}
		}
	}
}

// randomModes has Enforce three times, since most real charges are enforced.
var randomModes = []store.Mode{
	store.Enforce, store.Enforce, store.Enforce, store.Shadow, store.Peek, store.Force, store.Refund,
}

func randomStep(random *rand.Rand, counters []store.Charge, n, period int64) *store.Step {
	step := &store.Step{}
	if random.IntN(2) == 0 {
		step.Ticket = store.Ticket{Action: store.Open, ID: newTicketID(), Life: period}
	}
	for _, i := range random.Perm(len(counters))[:random.IntN(4)] {
		c := as(counters[i], pick(random, randomModes...), 1)
		if kind := c.Rule.Kind; kind != algorithm.Permits {
			rule, _ := specOf(kind).random(random, pick(random, n, n, n, n/3+1), period)
			rule.Closed = random.IntN(30) == 0
			c = under(c, rule)
			c.Cost = pick(random, 0, 1, random.Int64N(n/4+2), random.Int64N(n+1))
			c.Floor = pick(random, 0, 0, 0, n/10)
		} else if step.Ticket.Action == store.NoTicket {
			continue
		}
		last := len(step.Charges) - 1
		mayFollow := last >= 0 && !step.Charges[last].Otherwise && step.Charges[last].Mode < store.Force
		if mayFollow && random.IntN(5) == 0 {
			c.Otherwise = true
			c.Mode = step.Charges[last].Mode
		}
		step.Charges = append(step.Charges, c)
	}
	return step
}

// randomRedemption returns a step that finishes or renews the ticket of an earlier step.
func randomRedemption(random *rand.Rand, opened *store.Step, life int64) *store.Step {
	step := &store.Step{
		Ticket: store.Ticket{
			Action: pick(random, store.Finish, store.Finish, store.Renew),
			ID:     opened.Ticket.ID,
			Life:   life,
		},
	}
	for _, c := range opened.Charges {
		switch {
		case step.Ticket.Action == store.Renew:
			c.Mode = store.Peek
		case c.Rule.Kind == algorithm.Permits:
			c.Mode = store.Refund
		default:
			c = as(c, pick(random, store.Refund, store.Refund, store.Force), random.Int64N(c.Cost+2))
		}
		c.Otherwise = false
		c.Floor = 0
		step.Charges = append(step.Charges, c)
	}
	return step
}

func describe(step *store.Step) string {
	text := fmt.Sprintf("at %d, ticket action %d found %d", step.Now, step.Ticket.Action, step.Ticket.Found)
	for _, c := range step.Charges {
		text += fmt.Sprintf("\n  mode %d cost %d %+v: %+v", c.Mode, c.Cost, *c.Rule, c.Outcome)
	}
	return text
}
