package gateway

import (
	"context"
	"maps"

	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/llm"
)

// inProgress describes a call that has been admitted.
func (r *reservation) inProgress(request *llm.Request) pendingCall {
	call := pendingCall{
		Account:     r.account,
		API:         r.api,
		Began:       r.began,
		Estimate:    r.estimate.Bill,
		UsualOutput: r.estimate.usualOutput,
		IsClaimed:   r.isClaimed,
	}
	if r.isOpenEnded {
		call.OpenAnswers = request.Answers
	}
	return call
}

// noteEnd stores what a call has used, so that a restart can finish its ticket with that.
func (r *reservation) noteEnd(status int, mayHaveCounted bool) {
	r.gateway.pending.put(r.text, pendingCall{
		Account: r.account, Began: r.began, Estimate: r.estimate.Bill, IsClaimed: r.isClaimed,
		Used: r.used, Status: status, MayHaveCounted: mayHaveCounted,
	})
}

// ReadCalls reads from the data dir the calls to models that the node's last run left unsettled.
// It fails if that file is damaged. ResumeCalls must follow before the first request.
func (g *Gateway) ReadCalls() error {
	if g.DataDir == "" {
		return nil
	}
	return g.pending.open(g.DataDir)
}

// ResumeCalls settles those calls in the background, and begins to keep this run's. onSave gets the
// outcome of each save, about once a second.
func (g *Gateway) ResumeCalls(onSave func(error)) {
	if g.pending.file == nil {
		return
	}
	onSave(g.pending.save())
	var finishes []func()
	for ticket, call := range maps.Clone(g.pending.calls) {
		r := g.resumed(ticket, call)
		finishes = append(finishes, func() { r.Finish(context.WithoutCancel(g.life), call.Status) })
	}
	g.running.Go(func() {
		for sleep.For(g.life, pendingTick) == nil {
			onSave(g.pending.save())
		}
	})
	g.running.Go(func() {
		for _, finish := range finishes {
			if g.life.Err() == nil {
				finish()
			}
		}
	})
}

// resumed returns the reservation of an earlier run's call, ready to be finished. A call that was
// still in progress is charged and recorded as a stream that its client has left.
func (g *Gateway) resumed(ticket string, call pendingCall) *reservation {
	r := &reservation{
		gateway:  g,
		account:  call.Account,
		api:      call.API,
		estimate: charge{call.Estimate, call.UsualOutput},
	}
	r.text = ticket
	r.used = call.Used
	r.mayHaveCounted = call.MayHaveCounted
	r.began = call.Began
	r.isClaimed = call.IsClaimed
	if r.used != nil {
		return r
	}
	if route := g.table.Load().route(call.Account.Route); route != nil && route.LLM != nil {
		r.price, _ = route.LLM.Prices.Find(call.Account.Model)
	}
	kept := r.estimate
	if call.OpenAnswers > 0 {
		kept.Output = min(kept.Output, abandonedOutput(0, g.pending.stopped.Sub(call.Began), call.OpenAnswers))
		kept.usualOutput = min(kept.usualOutput, kept.Output)
	}
	r.used = r.appendCosts(nil, kept)
	// A power cut may have taken the note of its end.
	r.mayHaveCounted = true
	r.noteEnd(0, true)
	r.record(kept.Bill, false)
	return r
}
