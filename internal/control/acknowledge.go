package control

import (
	"regexp"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/limit/policy"
)

// budgetsAfresh lists those of the enforced version whose usage that policy would forget.
func (t *tx) budgetsAfresh(next *policy.Policy) []policy.Afresh {
	old, _ := t.policy(t.Enforced) // without one, there is no usage to forget
	return policy.BudgetsAfresh(old, next)
}

func unacknowledged(budgets []policy.Afresh, names []string) []policy.Afresh {
	return slices.DeleteFunc(
		slices.Clone(budgets),
		func(a policy.Afresh) bool { return slices.Contains(names, a.Limit) },
	)
}

// acknowledge stores the names, and refuses the version unless each budget that it starts afresh has been named.
// It also refuses a name that is not needed, so that none can stand in a script and pass a later change unseen.
func (t *tx) acknowledge(v *Version, next *policy.Policy, names []string) error {
	budgets := t.budgetsAfresh(next)
	open := unacknowledged(budgets, v.Acknowledged)
	if missing := unacknowledged(open, names); len(missing) > 0 {
		var causes, flags []string
		for _, a := range missing {
			causes = append(causes, a.String())
			flags = append(flags, "--acknowledge "+shellWord(a.Limit))
		}
		return conflict(
			"%s. What callers have used would be forgotten. If that is meant, pass %s (in the API, list the names in acknowledge)",
			strings.Join(causes, "; "),
			strings.Join(flags, " "),
		)
	}
	for _, name := range names {
		if !slices.ContainsFunc(budgets, func(a policy.Afresh) bool { return a.Limit == name }) {
			return invalid(
				"no budget named %.200q starts afresh in this version, so leave out that --acknowledge",
				name,
			)
		}
	}
	for _, a := range open {
		v.Acknowledged = append(v.Acknowledged, a.Limit)
		t.audit("budget_loss_acknowledged", versionSubject(v.Number), details{"limit": a.Limit, "why": a.Why})
	}
	if len(open) > 0 {
		t.exec(`UPDATE standings SET acknowledged = $1 WHERE version = $2`, asJSON{v.Acknowledged}, v.Number)
	}
	return nil
}

var plainWordPattern = regexp.MustCompile(`^[\pL\pN_.:/@+-]+$`)

// shellWord quotes a name so that it can be pasted into a shell.
func shellWord(name string) string {
	if plainWordPattern.MatchString(name) {
		return name
	}
	return "'" + strings.ReplaceAll(name, "'", `'\''`) + "'"
}

// lookAhead says what promoting the version would do, if it can still be promoted.
// The changes that an earlier release stored with it may say otherwise of its counters.
func (t *tx) lookAhead(v *Version) {
	if v.Base != t.Enforced || v.State == rejected {
		return
	}
	if old, next, err := t.both(v.Number); err == nil {
		v.Changes = policy.Diff(old, next)
		v.Unacknowledged = unacknowledged(policy.BudgetsAfresh(old, next), v.Acknowledged)
	}
}
