package storetest

import (
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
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
	permit := counter(window(algorithm.Permits, 2, minute))
	rate := counter(tokenBucket(10, day, 10))
	release := as(permit, store.Refund, 1)
	keep := as(permit, store.Peek, 1)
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

func testTryAndUndo(r *rig) {
	for _, rule := range append(allowing(10, minute), window(algorithm.Permits, 10, minute)) {
		r.now.Store(start() + 10*minute)
		c := counter(rule)
		try := func() *store.Step { return r.apply(store.Ticket{Action: store.Try, ID: newTicketID()}, c) }
		undo := func(step *store.Step) {
			step.Ticket.Action = store.Undo
			step.Charges[0].Mode = store.Refund
			equal(r, "undo", r.store.Apply(r.Context(), step), nil)
		}
		late := try()
		undo(try())
		r.wantLeft(c, 9)
		r.sleep(2 * minute)
		try()
		undo(late)
		r.wantLeft(c, 9)
	}
}

func testPartial(r *rig) {
	c := counter(tokenBucket(10, hour, 10))
	for _, want := range []int64{7, 3, 0} {
		step := r.apply(store.Ticket{Action: store.Try}, as(c, store.Partial, 7))
		if receipt := step.Receipts[0]; receipt.At != 0 || want > 0 {
			equal(r, "granted", receipt.Cost, want)
		}
	}
	r.sleep(hour / 10)
	r.wantLeft(c, 1)
}

func testNotes(r *rig) {
	note := counter(algorithm.Rule{})
	rate := counter(tokenBucket(10, day, 10))
	at := func(version int64, text string) store.Charge {
		return under(note, algorithm.Rule{Kind: algorithm.Note, Limit: version, Period: minute, Text: text})
	}
	const text = "more than sixteen bytes, \x00 and \xff too"
	version := r.outcome(at(0, text)).Remaining
	stale := r.do(at(0, "other"), rate)
	equal(r, "a write over an unread note", stale.Admitted(), false)
	equal(r, "its text", stale.Charges[0].Outcome.Note, text)
	equal(r, "a guarded charge", r.do(as(at(version, ""), store.Enforce, 0), rate).Admitted(), true)
	r.wantLeft(rate, 9)
	equal(r, "a write", r.do(at(version, "second")).Admitted(), true)
	equal(r, "the old version", r.outcome(at(version, "third")).Note, "second")
	r.sleep(minute)
	equal(r, "a write once it has lapsed", r.do(at(0, "anew")).Admitted(), true)
}
