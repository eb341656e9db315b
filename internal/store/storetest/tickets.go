package storetest

import (
	"github.com/weirhq/weir/internal/algorithm"
	"github.com/weirhq/weir/internal/store"
)

func testTicketLife(r *rig) {
	c := counter(window(algorithm.FixedWindow, 10, day))
	refund := as(c, store.Refund, 4)
	equal(r, "a ticket never issued", r.finish(newTicketID(), refund), store.TicketGone)
	denied, _ := r.open(minute, as(c, store.Enforce, 11))
	equal(r, "a denied request's ticket", r.finish(denied, refund), store.TicketGone)

	renewed, _ := r.open(minute, as(c, store.Enforce, 4))
	lapsed, _ := r.open(minute, as(c, store.Enforce, 4))
	r.sleep(minute - 1)
	equal(r, "renew", r.renew(renewed, minute, as(c, store.Peek, 4)), store.TicketOpen)
	r.sleep(1)
	equal(r, "a late finish", r.finish(lapsed, refund), store.TicketGone)
	equal(r, "a late renew", r.renew(lapsed, minute, as(c, store.Peek, 4)), store.TicketGone)
	r.wantLeft(c, 2)
	equal(r, "finish", r.finish(renewed, refund), store.TicketOpen)
	equal(r, "a second finish", r.finish(renewed, refund), store.TicketFinished)
	equal(r, "renew after finish", r.renew(renewed, minute, as(c, store.Peek, 4)), store.TicketFinished)
	r.wantLeft(c, 6)

	uncharged, _ := r.open(minute, as(c, store.Shadow, 7))
	r.finish(uncharged, as(c, store.Refund, 7))
	r.wantLeft(c, 6)

	bare, _ := r.open(minute)
	equal(r, "a ticket with no charge", r.finish(bare), store.TicketOpen)
}

func testRefundAndDebt(r *rig) {
	for _, rule := range allowing(100, minute) {
		r.now.Store(start() + 10*minute)
		c := counter(rule)
		first, _ := r.open(hour, as(c, store.Enforce, 40))
		second, _ := r.open(hour, as(c, store.Enforce, 40))
		r.finish(second, as(c, store.Refund, 30))
		r.finish(first, as(c, store.Refund, 30))
		r.wantLeft(c, 80)

		debtor, _ := r.open(hour, as(c, store.Enforce, 40))
		r.finish(debtor, as(c, store.Force, 110))
		equal(r, rule.Kind.String()+" admits in debt", r.do(c).Admitted(), false)

		r.sleep(2 * minute)
		late, _ := r.open(hour, as(c, store.Enforce, 100))
		r.sleep(2 * minute)
		r.do(as(c, store.Enforce, 100))
		r.finish(late, as(c, store.Refund, 100))
		r.wantLeft(c, 0)
	}

	// A charge that is still queued behind earlier usage comes back whole.
	busy := counter(tokenBucket(100, 100*second, 100))
	r.do(as(busy, store.Enforce, 80))
	queued, _ := r.open(hour, as(busy, store.Enforce, 20))
	r.sleep(30 * second)
	r.finish(queued, as(busy, store.Refund, 20))
	r.wantLeft(busy, 50)
}

func testPermits(r *rig) {
	permit, rate := counter(window(algorithm.Permits, 2, minute)), counter(tokenBucket(10, day, 10))
	release, keep := as(permit, store.Refund, 1), as(permit, store.Peek, 1)
	first, _ := r.open(hour, permit, rate)
	r.sleep(10 * second)
	abandoned, _ := r.open(hour, permit, rate)
	_, admitted := r.open(hour, permit, rate)
	equal(r, "a third permit", admitted, false)
	equal(r, "the wait for the oldest to lapse", r.outcome(keep).Wait, 50*second)
	r.wantLeft(rate, 8)

	r.finish(first, release)
	renewed, _ := r.open(hour, permit)
	r.finish(first, release)
	r.wantLeft(permit, 0)

	r.sleep(minute - 1)
	r.renew(renewed, hour, keep)
	r.wantLeft(permit, 0)
	r.sleep(1)
	r.wantLeft(permit, 1)
	r.renew(abandoned, hour, keep)
	r.wantLeft(permit, 1)
	r.sleep(minute)
	r.wantLeft(permit, 2)
}
