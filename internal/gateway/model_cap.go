package gateway

import (
	"bytes"
	"compress/gzip"
	"io"
	"net/http"
	"slices"

	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/llm"
)

const (
	// capHeader has the cap that the gateway has put on an answer.
	capHeader = "Weir-Output-Cap"
	// roomyCalls is how many of the longest answers a budget must last have had room for, for a
	// call to be decided without a look at it first.
	roomyCalls = 8
	// A capped answer gets one in this many parts of what is left, and there is one more part for
	// each other call with no cap of its own that the node has in progress.
	cappedShare = 4
	// maxSizings is how often a call is sized, when other nodes take the room that it has seen.
	maxSizings = 8
	// maxCapRetries is how often a call is sent again because its provider refuses the cap.
	maxCapRetries = 4
)

// decideUncapped decides on a call that has no cap and meets budgets. While they have room, they
// hold the model's longest answer. Otherwise they hold less, and the request is capped at that.
func (m *modelCall) decideUncapped(r *reservation, usualLength int64, budgets []*budgetState) error {
	d := &m.call.Decision
	if m.request.Cap > 0 {
		// The caller's cap is in a field that the server may ignore, so it is moved to the right one.
		r.estimate = chargeOf(m.billFor(r, 0))
		r.cap = m.request.CapFor(r.upstream.URL.Hostname(), m.request.Cap)
		return m.decide(r)
	}
	r.isOpenEnded = true
	longest := m.longestAnswer(r.try)
	for sizings := 1; ; sizings++ {
		wasSpent, err := m.sizeAndDecide(r, longest, min(usualLength, longest), budgets)
		if err != nil || d.Allowed || wasSpent || sizings == maxSizings || !isDeniedByBudget(d) {
			return err
		}
	}
}

// sizeAndDecide also reports whether a budget had too little left even before the decision.
func (m *modelCall) sizeAndDecide(
	r *reservation,
	longest, usualLength int64,
	budgets []*budgetState,
) (wasSpent bool, err error) {
	length := longest
	if tight := m.firstTight(r, longest, budgets); tight != nil {
		// Calls take turns, so that each sees what those before it have left. One that may be held
		// for a limit does not, since it would hold up the others.
		unlock := func() {}
		if m.call.Wait == 0 {
			tight.turn.Lock()
			unlock = tight.turn.Unlock
		}
		if m.firstTight(r, longest, budgets) == nil {
			unlock()
		} else {
			defer unlock()
			length, wasSpent, err = m.sizeAnswer(r, longest, usualLength)
			if err != nil {
				return false, err
			}
		}
	}
	r.cap = llm.OutputCap{}
	if length < longest {
		r.cap = m.request.CapFor(r.upstream.URL.Hostname(), length)
	}
	r.estimate = charge{m.billFor(r, length), m.request.Output(min(usualLength, length))}
	return wasSpent, m.decide(r)
}

// firstTight returns a budget that is not known to have plenty of room, or nil.
func (m *modelCall) firstTight(r *reservation, longest int64, budgets []*budgetState) *budgetState {
	for _, b := range budgets {
		cost := m.costIn(b.limit, r, longest)
		if !b.claim(cost, roomyCalls) {
			return b
		}
	}
	return nil
}

// sizeAnswer looks at what is left of the budgets, and returns the length that they are to hold.
func (m *modelCall) sizeAnswer(r *reservation, longest, usualLength int64) (length int64, isSpent bool, err error) {
	c := m.call
	c.Costs = r.appendCosts(c.Costs[:0], charge{})
	c.Peek = true
	err = m.Policy.Engine.Decide(m.life, c)
	c.Peek = false
	if err != nil {
		return 0, false, err
	}
	length = longest
	for i := range c.Decision.Limits {
		l := &c.Decision.Limits[i]
		// In an outage, a budget that fails open admits whatever it has left.
		if !isSpendable(l.Applied) || c.Decision.Degraded && l.Limit.OnFailure == policy.FailOpen {
			continue
		}
		left := l.Remaining.Digits
		prompt := m.costIn(l.Limit, r, 0)
		if 2*(m.costIn(l.Limit, r, longest)-prompt) <= max(left-prompt, 0) {
			continue
		}
		others := m.models.budget(l.Applied).calls.Load()
		// The very last of a budget goes to a short answer only if no refund is to come.
		least := int64(llm.LeastCap)
		if others > 0 {
			least = max(least, usualLength)
		}
		fitting := m.longestWithin(l.Limit, r, longest, left)
		share := m.longestWithin(l.Limit, r, longest, prompt+(left-prompt)/(cappedShare+others))
		length = min(length, max(share, min(usualLength, fitting), least))
		isSpent = isSpent || fitting < least
	}
	if length < longest && m.request.API == llm.Completions {
		// Some servers stop a completion with no cap at 16 tokens, and a high cap would lift that.
		length = min(length, max(usualLength, llm.LeastCap))
	}
	return length, isSpent, nil
}

func isDeniedByBudget(d *engine.Decision) bool {
	return slices.ContainsFunc(
		d.Limits,
		func(l engine.LimitResult) bool { return !l.Allowed && isSpendable(l.Applied) },
	)
}

// longestAnswer is what the route states for the model, or the default. It is more if the node
// has seen the model go beyond that.
func (m *modelCall) longestAnswer(t try) int64 {
	stated, isStated := m.route.LLM.MaxOutput.Find(t.model)
	if !isStated {
		stated = llm.MaxOutput
	}
	return max(stated, m.models.longestSeen(t))
}

// mendCap reports whether the provider has refused the gateway's cap, and then sets one that it
// may accept. Otherwise the response is as it was.
func (m *modelCall) mendCap(response *http.Response) bool {
	isRefusal := response.StatusCode == http.StatusBadRequest || response.StatusCode == http.StatusUnprocessableEntity
	if !isRefusal || m.held.cap.Tokens == 0 || m.in.Context().Err() != nil {
		return false
	}
	refusal, _ := io.ReadAll(io.LimitReader(response.Body, maxFailure)) // the next read fails likewise
	response.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(refusal), response.Body), response.Body}
	if unpacked, err := gzip.NewReader(bytes.NewReader(refusal)); err == nil {
		refusal, _ = io.ReadAll(io.LimitReader(unpacked, maxFailure)) // a part of it may be enough
	}
	next, ok := m.held.cap.After(m.request.API, refusal)
	if ok {
		m.held.cap = next
	}
	return ok
}
