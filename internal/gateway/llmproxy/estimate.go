package llmproxy

import (
	"fmt"
	"net/http"
	"slices"
	"sort"

	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/llm"
)

// charge is what the limits count of a call.
type charge struct {
	// Bill is what budgets count.
	llm.Bill
	// usualOutput is the number of output tokens that limits other than budgets count. It is less
	// than Bill.Output only while the length of an uncapped answer is not known.
	usualOutput int64
}

// chargeOf returns the charge for a bill that all limits count alike.
func chargeOf(b llm.Bill) charge { return charge{b, b.Output} }

// estimator works out what a request would cost at one model. It does no I/O.
type estimator struct {
	prompt *llm.Request
	// price is the model's price, or nil if it has none.
	price *llm.Price
	// history is the size in tokens of the response that the request continues, or 0 if the gateway
	// does not know it.
	history int64
}

// input returns the estimate of all that the model reads, in tokens.
func (e *estimator) input() int64 { return e.prompt.Prompt + e.history }

// hasUnseenInput reports whether the model reads input whose size the gateway cannot know.
func (e *estimator) hasUnseenInput() bool {
	return e.prompt.HasUnseenInput || e.prompt.Continues != "" && e.history == 0
}

// billFor returns the estimate for answers of the given length. A cap in the request overrides
// that.
func (e *estimator) billFor(length int64) llm.Bill {
	return e.price.Estimate(e.prompt, e.input(), e.prompt.Output(length))
}

// costIn returns the estimated cost of the call with answers of the given length, in the smallest
// parts of the limit's unit.
func (e *estimator) costIn(limit *policy.Limit, length int64) int64 {
	return e.costOf(limit, e.billFor(length))
}

// costOf returns what a bill costs in the smallest parts of a limit's unit. The call must have a
// cost in that unit.
func (e *estimator) costOf(limit *policy.Limit, bill llm.Bill) int64 {
	var cost amount.Cost
	if e.price != nil && e.price.Unit == limit.Unit {
		cost = e.price.Cost(bill)
	} else {
		var room [8]amount.Cost
		costs := bill.AppendCosts(room[:0], e.prompt.API)
		cost = costs[slices.IndexFunc(costs, func(c amount.Cost) bool { return c.Unit == limit.Unit })]
	}
	cost.Rounds = true
	parts, _ := cost.In(limit.Decimals) // A cost that rounds has no excess decimals to complain of.
	return parts
}

// longestWithin returns the longest answer, up to maxLength, with which the call costs a limit no
// more than allowed. That is 0 if there is none.
func (e *estimator) longestWithin(limit *policy.Limit, maxLength, allowed int64) int64 {
	if e.costIn(limit, maxLength) <= allowed {
		return maxLength
	}
	tooLong := sort.Search(int(maxLength), func(length int) bool { return e.costIn(limit, int64(length)) > allowed })
	return int64(max(tooLong-1, 0))
}

// checkPriced returns a 403 problem if a limit on money needs a cost that the model's price does
// not cover.
func (e *estimator) checkPriced(model string, limit *policy.Limit) error {
	problem := httperr.Problem{Status: http.StatusForbidden, Code: "model_not_priced"}
	if e.prompt.NamesOthers {
		return otherModelsProblem(problem.Code)
	}
	if e.price == nil || e.price.Unit != limit.Unit {
		const format = "The model %q has no price in %s, which the limit %q needs."
		problem.Param = "model"
		problem.Detail = fmt.Sprintf(format, model, limit.Unit, limit.Name)
		return problem
	}
	what, key := e.price.Unpriced(e.prompt, e.input())
	if what == "" {
		return nil
	}
	const format = "The prices of %q do not cover %s, and the limit %q needs this call's cost. " +
		"Leave that out, or ask the gateway's operator to state it in the prices, under %s."
	problem.Detail = fmt.Sprintf(format, model, what, limit.Name, key)
	return problem
}
