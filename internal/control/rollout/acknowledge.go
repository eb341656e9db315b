package rollout

import (
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/versions"
	"github.com/weirhq/weir/internal/limit/policy"
)

// acknowledge refuses the version v, whose policy is next, if v would reset the usage of a budget
// that is neither in names nor acknowledged before. It stores and audits the new acknowledgements.
//
// It also refuses a name that is not needed. Such a name could stay in a script, and let a later
// change pass unnoticed.
func (m Manager) acknowledge(v *versions.Version, next *policy.Policy, names []string) error {
	old, _ := m.versions.Policy(m.tx.Enforced) // Without an enforced policy, there is no usage to forget.
	budgets := policy.BudgetResets(old, next)
	pending := versions.Unacknowledged(budgets, v.Acknowledged)
	if missing := versions.Unacknowledged(pending, names); len(missing) > 0 {
		var causes []string
		hint := refusal.Hint{Code: refusal.MustAcknowledge}
		for _, a := range missing {
			causes = append(causes, a.String())
			hint.Names = append(hint.Names, a.Limit)
		}
		const format = "%s. What callers have used would be forgotten"
		return refusal.Conflict.New(format, strings.Join(causes, "; ")).WithHint(hint)
	}
	for _, name := range names {
		if !slices.ContainsFunc(budgets, func(a policy.BudgetReset) bool { return a.Limit == name }) {
			const format = "no budget named %.200q starts afresh in this version"
			return refusal.Invalid.New(format, name).With(refusal.NeedlessAcknowledge)
		}
	}
	subject := versions.Subject(v.Number)
	for _, a := range pending {
		v.Acknowledged = append(v.Acknowledged, a.Limit)
		m.tx.Audit("budget_loss_acknowledged", subject, audit.Details{"limit": a.Limit, "why": a.Why})
	}
	if len(pending) > 0 {
		m.tx.Exec(`UPDATE standings SET acknowledged = $1 WHERE version = $2`, db.JSON(v.Acknowledged), v.Number)
	}
	return nil
}
