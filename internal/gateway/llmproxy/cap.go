package llmproxy

import (
	"bytes"
	"compress/gzip"
	"io"
	"net/http"
	"slices"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/llm"
)

const (
	// If a budget was last seen to have room for roomyCalls answers of the greatest length, a call
	// is admitted without first reading the budget from the store.
	roomyCalls = 8
	// When a budget is low, the gateway caps an answer at 1/(cappedShare+n) of what is left, where
	// n is the number of other uncapped calls that the node has in flight.
	cappedShare = 4
	// maxSizings is the most times that a call's output cap is chosen, when other nodes keep
	// spending the budget before the call is admitted.
	maxSizings = 8
	// maxCapRetries is how often a call is sent again because its provider refuses the cap.
	maxCapRetries = 4
)

// decideUncapped checks a call that has no output cap against the limits, which include budgets.
// While the budgets have room, it reserves the model's longest answer. Otherwise it reserves less,
// and caps the request's output at the reserved length.
func (v reserver) decideUncapped(usualLength int64, budgets []*budgetState) error {
	a := v.attempt
	d := &v.request.Limits.Decision
	if a.prompt.Cap > 0 {
		// The caller's cap is in a field that the server may ignore, so it is moved to the right
		// one.
		a.held.estimate = chargeOf(a.billFor(0))
		a.cap = a.prompt.CapFor(a.upstream.URL.Hostname(), a.prompt.Cap)
		return v.decide()
	}
	a.isOpenEnded = true
	longest := a.longestAnswer()
	for sizings := 1; ; sizings++ {
		wasSpent, err := v.sizeAndDecide(longest, min(usualLength, longest), budgets)
		if err != nil || d.Allowed || wasSpent || sizings == maxSizings || !isDeniedByBudget(d) {
			return err
		}
	}
}

// sizeAndDecide chooses the length of answer to reserve, and checks that estimate against the
// limits. wasSpent is true if a budget had too little left even before the decision, so that
// choosing again is of no use.
func (v reserver) sizeAndDecide(longest, usualLength int64, budgets []*budgetState) (wasSpent bool, err error) {
	a := v.attempt
	length := longest
	if tight := v.firstTight(longest, budgets); tight != nil {
		// Calls on a low budget take its lock, so that each sees what the earlier calls have left.
		// A call that may wait for a limit skips the lock, since it would hold up the others.
		unlock := func() {}
		if v.request.Limits.Wait == 0 {
			tight.turn.Lock()
			unlock = tight.turn.Unlock
		}
		if v.firstTight(longest, budgets) == nil {
			unlock()
		} else {
			defer unlock()
			length, wasSpent, err = v.sizeAnswer(longest, usualLength)
			if err != nil {
				return false, err
			}
		}
	}
	a.cap = llm.OutputCap{}
	if length < longest {
		a.cap = a.prompt.CapFor(a.upstream.URL.Hostname(), length)
	}
	a.held.estimate = charge{a.billFor(length), a.prompt.Output(min(usualLength, length))}
	return wasSpent, v.decide()
}

// firstTight returns the first budget that is not known to have plenty of room, or nil. It deducts
// the longest answer from what is thought to be left of each budget before that one.
func (v reserver) firstTight(longest int64, budgets []*budgetState) *budgetState {
	for _, b := range budgets {
		if !b.deductIfRoomy(v.attempt.costIn(b.limit, longest)) {
			return b
		}
	}
	return nil
}

// sizeAnswer asks the store what is left of the budgets, and returns the length of answer to
// reserve. isSpent is true if a budget has no room even for a short answer.
func (v reserver) sizeAnswer(longest, usualLength int64) (length int64, isSpent bool, err error) {
	a := v.attempt
	limits := v.request.Limits
	limits.Costs = a.held.appendCosts(limits.Costs[:0], charge{})
	limits.Peek = true
	err = a.service.options.Engine.Decide(a.service.life, limits)
	limits.Peek = false
	if err != nil {
		return 0, false, err
	}
	length = longest
	for i := range limits.Decision.Limits {
		l := &limits.Decision.Limits[i]
		// In an outage, a budget that fails open admits a call whatever it has left.
		if !isSpendable(l.Applied) || limits.Decision.Degraded && l.Limit.OnFailure == policy.FailOpen {
			continue
		}
		left := l.Remaining.Digits
		promptCost := a.costIn(l.Limit, 0)
		if 2*(a.costIn(l.Limit, longest)-promptCost) <= max(left-promptCost, 0) {
			continue
		}
		others := a.service.memory.budget(l.Applied).uncappedCalls.Load()
		// The last of a budget is spent on an unusually short answer only if no other uncapped call
		// is in flight, since such a call may refund tokens.
		shortest := int64(llm.MinCap)
		if others > 0 {
			shortest = max(shortest, usualLength)
		}
		fitting := a.longestWithin(l.Limit, longest, left)
		share := a.longestWithin(l.Limit, longest, promptCost+(left-promptCost)/(cappedShare+others))
		length = min(length, max(share, min(usualLength, fitting), shortest))
		isSpent = isSpent || fitting < shortest
	}
	if length < longest && a.prompt.API == llm.Completions {
		// Some servers stop an uncapped completion at 16 tokens, and a high cap would lift that.
		length = min(length, max(usualLength, llm.MinCap))
	}
	return length, isSpent, nil
}

func isDeniedByBudget(d *decision.Decision) bool {
	return slices.ContainsFunc(d.Limits, func(l decision.LimitResult) bool {
		return !l.Allowed && isSpendable(l.Applied)
	})
}

// longestAnswer returns the max_output that the route states for the model, or the default. It is
// more if the node has seen the model go beyond that.
func (a *attempt) longestAnswer() int64 {
	stated, isStated := a.settings.MaxOutput.Find(a.model)
	if !isStated {
		stated = llm.MaxOutput
	}
	return max(stated, a.service.memory.longestSeen(a.target))
}

// adjustCap reports whether the response is the provider's refusal of the gateway's cap, and if so
// sets a cap that the provider may accept. In either case the response's body can still be read.
func (a *attempt) adjustCap(response *http.Response) bool {
	isRefusal := response.StatusCode == http.StatusBadRequest || response.StatusCode == http.StatusUnprocessableEntity
	if !isRefusal || a.cap.Tokens == 0 {
		return false
	}
	refusal, _ := io.ReadAll(io.LimitReader(response.Body, MaxErrorBody)) // The next read fails likewise.
	response.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(refusal), response.Body), response.Body}
	if unpacked, err := gzip.NewReader(bytes.NewReader(refusal)); err == nil {
		refusal, _ = io.ReadAll(io.LimitReader(unpacked, MaxErrorBody)) // A part of the text may be enough.
	}
	next, ok := a.cap.AfterRejection(a.prompt.API, refusal)
	if ok {
		a.cap = next
	}
	return ok
}
