package storetest

import (
	"sync"
	"sync/atomic"
	"time"
	_ "time/tzdata" // the machine may have no time zone database

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

func testAllOrNothing(r *rig) {
	for _, rule := range allowing(10, minute) {
		wide := counter(rule)
		narrow := counter(window(algorithm.FixedWindow, 3, minute))
		for i := range 8 {
			equal(r, "admitted", r.do(wide, narrow).Admitted(), i < 3)
		}
		r.wantLeft(wide, 7)
	}
}

func testModes(r *rig) {
	for _, rule := range allowing(10, minute) {
		c := counter(rule)
		gate := counter(window(algorithm.FixedWindow, 1, minute))
		equal(r, "a peek is charged", r.outcome(as(c, store.Peek, 1)).Charged, false)
		r.wantLeft(c, 10)

		r.do(as(c, store.Shadow, 1), gate)
		r.do(as(c, store.Shadow, 1), gate)
		r.wantLeft(c, 9)

		r.do(as(c, store.Force, 4), as(c, store.Force, 4), gate)
		r.wantLeft(c, 1)
		r.do(as(c, store.Refund, 3))
		r.wantLeft(c, 4)

		r.do(as(c, store.Force, 6))
		forced := r.outcome(as(c, store.Force, 1))
		equal(r, "a forced charge over the limit is refused and charged", forced.Wait > 0 && forced.Charged, true)
		shadowed := r.do(as(c, store.Shadow, 1))
		equal(r, "a full shadow counter admits", shadowed.Admitted(), true)
		equal(r, "a full shadow counter is charged", shadowed.Charges[0].Outcome.Charged, false)
		r.do(as(c, store.Refund, 5))
		r.wantLeft(c, 2)
		r.do(as(c, store.Refund, 500))
		r.wantLeft(c, 10)
	}
}

func testFloorAndOtherwise(r *rig) {
	own := counter(tokenBucket(2, hour, 2))
	pool := counter(tokenBucket(10, hour, 10))
	pool.Otherwise = true
	pool.Floor = 7
	for i := range 7 {
		step := r.do(own, pool)
		equal(r, "admitted", step.Admitted(), i < 5)
		equal(r, "the pool is skipped", step.Charges[1].Outcome.Skipped, i < 2)
	}
	pool.Otherwise = false
	pool.Floor = 0
	r.wantLeft(pool, 7)
}

func testRateEdits(r *rig) {
	for i, rule := range allowing(100, hour) {
		if rule.Kind == algorithm.LeakyBucket {
			continue
		}
		c := counter(rule)
		r.do(as(c, store.Enforce, 60))
		equal(r, "admitted under a lower limit", r.do(under(c, allowing(50, hour)[i])).Admitted(), false)
		r.wantLeft(under(c, allowing(200, hour)[i]), 140)
		r.wantLeft(c, 40)
	}

	slow := counter(tokenBucket(10, 10*second, 10))
	fast := under(slow, tokenBucket(100, 10*second, 10))
	r.do(as(slow, store.Enforce, 10))
	equal(r, "the wait at the last charge's rate", r.outcome(fast).Wait, second)
	r.sleep(second)
	r.do(fast)
	equal(r, "the wait at the new rate", r.outcome(fast).Wait, second/10)

	paced := counter(leakyBucket(1, second, minute))
	paced.Rule.Limit = 3
	r.do(as(paced, store.Enforce, 3))
	quicker := under(paced, leakyBucket(10, second, minute))
	equal(r, "the turn after those already given", r.outcome(quicker).Delay, 3*second)
	equal(r, "the turn at the new rate", r.outcome(quicker).Delay, 3*second+second/10)
}

func testLargestCost(r *rig) {
	paced := counter(leakyBucket(1000, second, second))
	equal(r, "the wait of a cost above the limit", r.outcome(as(paced, store.Enforce, 1001)).Wait, algorithm.Never)
	equal(r, "a cost at the limit is admitted", r.do(as(paced, store.Enforce, 1000)).Admitted(), true)
	equal(r, "the next turn", r.outcome(paced).Delay, second)

	// A stored ticket may have a rule with no Limit, and is still renewed and corrected.
	stored := counter(leakyBucket(1000, second, minute))
	stored.Rule.Limit = 0
	id, admitted := r.open(hour, as(stored, store.Enforce, 5000))
	equal(r, "admitted with no limit", admitted, true)
	renewal := r.apply(store.Ticket{Action: store.Renew, ID: id, Life: hour}, as(stored, store.Peek, 5000))
	equal(r, "the wait at a renewal", renewal.Charges[0].Outcome.Wait, 0)
	r.finish(id, as(stored, store.Refund, 3000))
	equal(r, "the turn after the refund", r.outcome(stored).Delay, 2*second)
}

func testClockStepsBack(r *rig) {
	for _, rule := range allowing(10, minute) {
		r.now.Store(start() + 10*minute)
		c := counter(rule)
		r.do(as(c, store.Enforce, 10))
		for _, step := range []int64{-second, -5 * minute, 5 * minute, second} {
			r.sleep(step)
			equal(r, rule.Kind.String()+" admits", r.do(c).Admitted(), false)
		}
		r.sleep(2 * minute)
		r.wantLeft(c, 10)
	}
}

func testCalendar(r *rig) {
	for _, test := range []struct {
		calendar          algorithm.Calendar
		zone, used, fresh string
	}{
		{algorithm.Month, "Asia/Shanghai", "2031-02-28T09:00:00+08:00", "2031-03-01T00:00:00+08:00"},
		{algorithm.Day, "America/New_York", "2031-03-09T00:30:00-05:00", "2031-03-10T00:00:00-04:00"},
		{algorithm.Week, "UTC", "2031-03-16T23:59:59Z", "2031-03-17T00:00:00Z"},
		{algorithm.Week, "UTC", "2031-03-17T00:00:00Z", "2031-03-24T00:00:00Z"},
		// Midnight is skipped here, and then repeated.
		{algorithm.Day, "America/Santiago", "2031-09-06T12:00:00-04:00", "2031-09-07T01:00:00-03:00"},
		{algorithm.Day, "America/Havana", "2031-11-01T12:00:00-04:00", "2031-11-02T00:00:00-04:00"},
		{algorithm.Day, "America/Havana", "2031-11-02T00:10:00-04:00", "2031-11-03T00:00:00-05:00"},
		{algorithm.Month, "UTC", "2031-12-31T00:00:00Z", "2032-01-01T00:00:00Z"},
	} {
		zone, zoneErr := time.LoadLocation(test.zone)
		used, usedErr := time.Parse(time.RFC3339, test.used)
		fresh, freshErr := time.Parse(time.RFC3339, test.fresh)
		if zoneErr != nil || usedErr != nil || freshErr != nil {
			r.Fatal(zoneErr, usedErr, freshErr)
		}
		rule := window(algorithm.FixedWindow, 1, day)
		rule.Calendar = test.calendar
		rule.Zone = zone
		c := counter(rule)
		r.now.Store(used.UnixMicro())
		r.do(c)
		equal(r, "the wait from "+test.used, r.outcome(c).Wait, fresh.Sub(used).Microseconds())
		r.now.Store(fresh.UnixMicro() - 1)
		r.wantLeft(c, 0)
		r.sleep(1)
		r.wantLeft(c, 1)
	}
}

func testFullLog(r *rig) {
	const extra = 5
	c := counter(window(algorithm.SlidingLog, 2*algorithm.MaxLogEntries, minute))
	for range algorithm.MaxLogEntries + extra {
		r.sleep(1)
		r.do(c)
	}
	r.wantLeft(c, algorithm.MaxLogEntries-extra)
	r.sleep(minute - 1)
	r.wantLeft(c, 2*algorithm.MaxLogEntries-extra-1)
	r.sleep(1)
	r.wantLeft(c, 2*algorithm.MaxLogEntries)
}

func testDebtSaturates(r *rig) {
	for _, rule := range allowing(10, minute) {
		c := counter(rule)
		for range 20 {
			r.do(as(c, store.Force, algorithm.MaxAmount))
		}
		equal(r, rule.Kind.String()+" waits out the debt", r.outcome(c).Wait >= minute, true)
	}
}

func testInOrder(r *rig) {
	c := counter(tokenBucket(700, minute, 700))
	steps := make([]*store.Step, 1000)
	for i := range steps {
		steps[i] = &store.Step{Charges: []store.Charge{c}}
	}
	r.store.ApplyEach(r.Context(), steps)
	for i, step := range steps {
		if step.Err != nil || step.Admitted() != (i < 700) ||
			step.Charges[0].Outcome.Remaining != max(699-int64(i), 0) {
			r.Fatalf("step %d: %v, %+v", i, step.Err, step.Charges[0].Outcome)
		}
	}
}

func testConcurrent(r *rig) {
	for _, rule := range allowing(100, minute) {
		shared := counter(rule)
		var admitted atomic.Int64
		var callers sync.WaitGroup
		for i := range 16 {
			charges := []store.Charge{shared, counter(tokenBucket(15, minute, 15))}[:1+i%2]
			callers.Go(func() {
				for range 20 {
					if r.do(charges...).Admitted() {
						admitted.Add(1)
					}
				}
			})
		}
		callers.Wait()
		equal(r, rule.Kind.String()+" admitted", admitted.Load(), 100)
	}
}

func testReset(r *rig) {
	const period = 1000e6
	for _, rule := range append(allowing(4, period), algorithm.Rule{Kind: algorithm.Permits, Limit: 4, Period: period}) {
		c := counter(rule)
		neighbour := counter(rule)
		gate := counter(tokenBucket(1, 1000*period, 1))
		neighbour.Table = c.Table
		gate.Key = c.Key
		neighbour.Key.Set([]byte("neighbour"))
		spend := func(charges ...store.Charge) {
			_, admitted := r.open(period, charges...)
			equal(r, rule.Kind.String()+" admitted", admitted, true)
		}
		spend(c)
		r.sleep(period)
		spend(c, neighbour)
		spend(c)
		left := r.outcome(as(neighbour, store.Peek, 1)).Remaining
		r.do(as(neighbour, store.Peek, 1), as(c, store.Reset, 0), gate)
		r.wantLeft(c, 4)
		r.wantLeft(neighbour, left)
		spend(c)
		r.do(as(c, store.Reset, 0), gate)
		r.wantLeft(c, 3)
	}
}
