package rollout

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/limit/policy"
)

// maxIncluded is how many values a canary may include by name.
const maxIncluded = 1000

// planCanary fills in the canary r from the promotion, and checks the result. If a running canary
// still picks its callers by the same attribute, it keeps the settings that the promotion leaves
// out.
func (m Manager) planCanary(r *fleet.Rollout, to Promotion) (warnings []string, err error) {
	old, next, err := m.versions.EnforcedAnd(r.Version)
	if err != nil {
		return nil, err
	}
	current := m.tx.Rollout
	if current != nil && current.Stage == fleet.Canary && cmp.Or(to.By, current.By) == current.By {
		*r = *current
	} else if current != nil {
		r.Budget = current.Budget
	}
	r.By = cmp.Or(to.By, r.By)
	if to.Percent != nil {
		r.Percent = *to.Percent
	}
	if to.Include != nil {
		r.Include = nil
	}
	for _, value := range to.Include {
		if err := refusal.CheckText("value to include", value, policy.MaxValueSize); err != nil {
			return nil, err
		}
		value = strings.TrimSpace(value)
		if value != "" {
			r.Include = append(r.Include, next.Normalize(r.By, value))
		}
	}
	if err := checkCanary(r, old, next); err != nil {
		return nil, err
	}
	return canaryWarnings(r.By, old, next), startGuard(m.tx, r, to.ErrorBudget)
}

func checkCanary(r *fleet.Rollout, old, next *policy.Policy) error {
	switch {
	case r.By == "":
		const detail = "a canary needs the attribute that tells callers apart"
		return refusal.Invalid.New(detail).With(refusal.CanaryNeedsAttribute)
	case r.Percent < 0 || r.Percent > 100:
		return refusal.Invalid.New("the percentage must be from 0 to 100")
	case r.Percent == 0 && r.Include == nil:
		const detail = "a canary needs a percentage above 0, or values to include"
		return refusal.Invalid.New(detail).With(refusal.CanaryNeedsCallers)
	case len(r.Include) > maxIncluded:
		return refusal.Invalid.New("a canary includes at most %d values", maxIncluded)
	}
	if err := refusal.CheckText("attribute", r.By, refusal.MaxNameSize); err != nil {
		return err
	}
	if err := policy.CheckCanary(old, next, r.By); err != nil {
		return refusal.Conflict.New("version %d cannot have a canary by %s: %v", r.Version, policy.Printable(r.By), err)
	}
	return nil
}

// canaryWarnings warns of the changes from old to next that a canary would not fully test, if it
// picks its callers by the attribute by.
func canaryWarnings(by string, old, next *policy.Policy) (warnings []string) {
	if !old.Reads(by) && !next.Reads(by) {
		const format = "neither version uses %s, and a request without it stays out of the canary"
		warnings = append(warnings, fmt.Sprintf(format, policy.Printable(by)))
	}
	for _, l := range policy.ChangedLimits(old, next) {
		if !slices.Contains(next.Per(l), by) && len(warnings) < 10 {
			const format = "limit %s is not counted by %s, so the canary shows only a part of what it will do"
			warnings = append(warnings, fmt.Sprintf(format, policy.Printable(l.Name), policy.Printable(by)))
		}
	}
	return warnings
}
