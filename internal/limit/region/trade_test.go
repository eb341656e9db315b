package region

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
)

// site is a region with no peers, so that a test carries each message itself. Fake time starts at a midnight.
type site struct {
	*testing.T
	*Store
	policy *policy.Policy
	heard  chan event.Event
}

func splitPolicy(t *testing.T, shares string) *policy.Policy {
	p, err := policy.Parse([]byte("limits: [{name: a, rate: 1000/day, regions: {mode: split, shares: {" + shares + "}}}]"))
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func inRegions(t *testing.T, test func(eu, us site)) {
	synctest.Test(t, func(t *testing.T) {
		start := func(name string) site {
			local, _ := memory.Open(memory.Options{})
			t.Cleanup(func() { local.Close() })
			s := site{T: t, policy: splitPolicy(t, "eu: 50%, us: 50%"), heard: make(chan event.Event, 10)}
			events := event.NewSink(func(e event.Event) { s.heard <- e })
			t.Cleanup(events.Close)
			s.Store = New(local, time.Second, Options{Name: name}, events)
			t.Cleanup(func() { s.Close() })
			s.SetPolicy(s.policy, nil, nil)
			return s
		}
		test(start("eu"), start("us"))
	})
}

func (s site) charge() store.Charge {
	return store.Charge{Table: s.policy.Limits[0].Table, Rule: &s.policy.Limits[0].Quota.Rule, Cost: 1}
}

func (s site) spend(n int) (admitted int) {
	for range n {
		step := &store.Step{Charges: []store.Charge{s.charge()}}
		if err := s.Apply(s.Context(), step); err != nil {
			s.Fatal(err)
		} else if step.Admitted() {
			admitted++
		}
	}
	return admitted
}

func (s site) position() *position { return s.read(s.Context(), []store.Charge{s.charge()})[0] }

func (s site) wantRoom(want int) {
	s.Helper()
	if got := s.spend(1000); got != want {
		s.Errorf("%s admitted %d, want %d", s.name, got, want)
	}
}

// beginRound has the borrower ask eu for a loan of that many percent.
func (s site) beginRound(percent int64) (*position, ask) {
	time.Sleep(time.Millisecond)
	at := s.position()
	step := at.propose("eu", &offer{Amount: percent * whole / 100})
	s.write(s.Context(), []*position{at}, []*store.Step{step})
	account := at.ledger.accountWith("eu", at.now)
	return at, ask{Charge: at.charge.Pack(nil), Window: at.window(), Want: percent * whole / 100, Round: account.round, Held: account.held}
}

func (s site) answer(a ask) *offer {
	offers, err := s.lend(s.Context(), "us", []ask{a})
	if err != nil {
		s.Fatal(err)
	}
	return offers[0]
}

func (s site) borrow(lender site, percent int64) {
	at, a := s.beginRound(percent)
	s.credit(s.Context(), "eu", []*position{at}, []*offer{lender.answer(a)})
}

func TestLoanMovesAllowance(t *testing.T) {
	inRegions(t, func(eu, us site) {
		us.borrow(eu, 30)
		eu.wantRoom(200)
		us.wantRoom(800)
	})
}

func TestWhatIsSpentWhileALoanIsWeighedIsNotLent(t *testing.T) {
	inRegions(t, func(eu, us site) {
		_, a := us.beginRound(30)
		at := eu.position()
		_, step := at.makeOffer("us", a)
		eu.spend(400)
		steps := []*store.Step{step}
		eu.write(eu.Context(), []*position{at}, steps)
		if steps[0] != nil {
			t.Error("the loan was granted")
		}
		eu.wantRoom(100)
	})
}

func TestOldRoundTakesNoLoanBack(t *testing.T) {
	inRegions(t, func(eu, us site) {
		_, old := us.beginRound(5)
		us.borrow(eu, 30)
		if o := eu.answer(old); o != nil {
			t.Errorf("got %+v", o)
		}
		eu.wantRoom(200)
	})
}

func TestLateGrantIsNotCredited(t *testing.T) {
	inRegions(t, func(eu, us site) {
		at, a := us.beginRound(30)
		late := eu.answer(a)
		us.borrow(eu, 5)
		us.credit(us.Context(), "eu", []*position{at}, []*offer{late})
		eu.wantRoom(450)
		us.wantRoom(550)
	})
}

func TestNewWindowLendsNothingToTheOld(t *testing.T) {
	inRegions(t, func(eu, us site) {
		eu.spend(500)
		_, a := us.beginRound(30)
		time.Sleep(24 * time.Hour)
		if o := eu.answer(a); o != nil {
			t.Errorf("got %+v", o)
		}
	})
}

func TestDroppingARegionTakesBackItsLoan(t *testing.T) {
	inRegions(t, func(eu, us site) {
		us.borrow(eu, 30)
		eu.SetPolicy(splitPolicy(t, "eu: 100%"), []*policy.Policy{eu.policy}, nil)
		eu.wantRoom(1000)
		for _, want := range []string{"no peer in region us", "added or removed"} {
			if got := fmt.Sprint((<-eu.heard).Details); !strings.Contains(got, want) {
				t.Errorf("got %s, want %q", got, want)
			}
		}
	})
}

func TestRegionOutOfTouchCountsWithWhatItBorrowed(t *testing.T) {
	inRegions(t, func(eu, us site) {
		us.borrow(eu, 30)
		eu.spend(10)
		eu.watched.report(eu.position(), "us", nil)
		if got, want := eu.Usage(new(eu.charge()).Counter()), (Usage{Share: 0.2, Used: 10, Limit: 1000, Error: 800}); got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	})
}

func TestBusyCounterIsTradedAmongManyQuietOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w watchList
		add := func(key string) {
			c := store.Charge{Table: &store.Table{ID: 1}}
			c.Key.Set([]byte(key))
			w.add(&c, true)
			time.Sleep(time.Microsecond)
		}
		for n := range 2 * maxWatched {
			add(fmt.Sprint(n))
			if n > maxWatched && n%10 == 0 {
				add("busy")
			}
		}
		if first := w.due("us")[0]; string(first.Key.Bytes()) != "busy" || len(w.entries) != maxWatched {
			t.Errorf("%q comes first, of %d", first.Key.Bytes(), len(w.entries))
		}
	})
}
