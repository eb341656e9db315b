package model

import (
	"slices"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
)

// billedCall is a call to a model that reached the provider.
type billedCall struct {
	// admission is the client's call, with its Start and End narrowed to the time in which the
	// gateway decided it.
	admission *history.Call
	client    *history.Call
	bill      *history.Call
}

// billedCalls pairs each of the provider's bills with the client's call that caused it.
func billedCalls(k *counter) []billedCall {
	clients := map[string]*history.Call{}
	for _, call := range k.calls {
		if call.Op == history.AskModel {
			clients[call.Request] = call
		}
	}
	var billed []billedCall
	for _, bill := range k.calls {
		if client := clients[bill.Request]; bill.Op == history.Bill && client != nil {
			admission := *client
			admission.End = bill.Start
			billed = append(billed, billedCall{&admission, client, bill})
		}
	}
	return billed
}

// checkModelBudget requires that the provider billed a tenant no more than the budget, plus the
// allowances in docs/gateway/gateway-llm.md and docs/limits/budgets.md. A client that hangs up, or
// a node's fault, adds only the error in a prompt's estimate, since the call's reservation then
// stands.
func checkModelBudget(c *checker, k *counter) {
	var total float64
	var end time.Duration
	for _, bill := range where(k.calls, func(call *history.Call) bool { return call.Op == history.Bill }) {
		total += bill.Cost
		end = bill.End
	}
	if total == 0 {
		return
	}

	l := &ledger{checker: c}
	calls := billedCalls(k)
	var promptErrors, uncharged, outageExcess float64
	billedInOutage := map[*history.Fault]float64{}
	for _, call := range calls {
		isOutageDebt := l.neverReachedStore(call.admission)
		// A call that timed out at the store may be charged neither there nor as a debt.
		if !isOutageDebt && !l.wasExact(call) || l.mayBeLost(call, isOutageDebt, calls) {
			uncharged += call.bill.Cost
			continue
		}
		if isOutageDebt {
			billedInOutage[l.outageAround(call.admission)] += call.bill.Cost
		}
		if !l.wasSettledInTime(call, calls) {
			promptErrors += call.bill.PromptError
		}
	}
	for _, billed := range billedInOutage {
		outageExcess += min(billed, k.limit.Size/100)
	}
	const format = "%s: %.0f tokens were billed of %.0f; " +
		"prompts explain %.0f more, outages %.0f, and charges that may be lost %.0f"
	c.expect(ModelBudget, total <= k.limit.Size+promptErrors+outageExcess+uncharged, end,
		format, k.name, total, k.limit.Size, promptErrors, outageExcess, uncharged)
}

// wasExact reports whether the store certainly admitted the call. If the client got no response,
// the node's probes must show that the node had the store and was past its ramp.
func (l *ledger) wasExact(call billedCall) bool {
	if call.client.Answered() {
		return call.client.Exact()
	}
	admission := call.admission
	return l.isPrompt(admission) &&
		l.connected[admission.Node].covers(admission.Start-l.setup.Ramp-settleTime, admission.End)
}

// mayBeLost reports whether the store may have lost the call's reservation, and admitted another call
// without it.
func (l *ledger) mayBeLost(call billedCall, isOutageDebt bool, all []billedCall) bool {
	reservation := l.newWrite(call.admission, true, isOutageDebt)
	for _, loss := range l.losses {
		if loss.Applied < reservation.Start {
			continue
		}
		mayHaveMissed := func(other billedCall) bool {
			decided := span{other.admission.Start, other.admission.End}
			return decided.to >= loss.Start && !l.isRestored(reservation, loss, decided)
		}
		if slices.ContainsFunc(all, mayHaveMissed) {
			return true
		}
	}
	return false
}

// wasSettledInTime reports whether the store had the call's true usage before it admitted a later
// call. If so, the error in the estimate of the call's prompt excuses no overspending.
func (l *ledger) wasSettledInTime(call billedCall, all []billedCall) bool {
	client := call.client
	if !client.Complete {
		return false
	}
	return slices.ContainsFunc(all, func(later billedCall) bool {
		return later.client.Exact() && later.admission.Start > client.End+settleTime &&
			l.connected[client.Node].covers(client.Start, later.admission.End)
	}) && !anyDuring(l.losses, span{client.Start, never})
}
