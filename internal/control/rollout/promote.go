package rollout

import (
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/versions"
)

// toEnforce is the target of a promotion that ends the rollout by enforcing the version.
const toEnforce = "enforce"

// Promotion says which stage a version goes to. A running canary keeps the settings that are left
// out.
type Promotion struct {
	// To is "shadow", "canary" or "enforce".
	To string `json:"to"`
	// Percent is the percentage of By's values that are in the canary.
	Percent *float64 `json:"percent,omitempty"`
	// By is the attribute by which a canary picks its callers.
	By string `json:"by,omitempty"`
	// Include lists the values of By that are in the canary, whatever the percentage.
	Include []string `json:"include,omitzero"`
	// ErrorBudget is the percentage of its requests that a canary may newly deny before it is
	// rolled back.
	ErrorBudget *float64 `json:"error_budget,omitempty"`
	// Acknowledge names the budgets that may start afresh. It is needed for a version that was
	// rolled back, or that an earlier release of Weir stored.
	Acknowledge []string `json:"acknowledge,omitempty"`
}

// Promote puts a version in shadow or in canary, or enforces it, and returns the version. A version
// that is to be enforced before its EffectiveAt is scheduled instead.
func (m Manager) Promote(number int64, to Promotion) (versions.Version, error) {
	return m.changeVersion(number, func(v *versions.Version) error { return m.promote(v, to) })
}

func (m Manager) promote(v *versions.Version, to Promotion) (err error) {
	tx := m.tx
	stage := fleet.Stage(to.To)
	hasCanarySettings := to.Percent != nil || to.By != "" || to.Include != nil || to.ErrorBudget != nil
	switch {
	case stage != fleet.Shadow && stage != fleet.Canary && to.To != toEnforce:
		return refusal.Invalid.New("promote to shadow, canary or enforce, not %.64q", to.To)
	case stage != fleet.Canary && hasCanarySettings:
		return refusal.Invalid.New("percent, by, include and an error budget are for a canary")
	case to.To == toEnforce && v.EffectiveAt.After(tx.Now):
		stage = fleet.Scheduled
	}
	// A canary can be promoted again, to change its settings.
	isAtStage := v.State == string(stage) && stage != fleet.Canary
	v.Unchanged = isAtStage || v.State == versions.Enforced && to.To == toEnforce
	if v.Unchanged {
		return nil
	}
	if err := m.checkPromotable(v, stage); err != nil {
		return err
	}
	if stage != fleet.Shadow || to.Acknowledge != nil {
		compiled, _ := m.versions.Policy(v.Number) // checkPromotable has compiled the policy.
		if err := m.acknowledge(v, compiled, to.Acknowledge); err != nil {
			return err
		}
	}

	next := fleet.Rollout{Version: v.Number, Stage: stage, Since: tx.Now}
	if tx.Rollout != nil {
		next.Run = tx.Rollout.Run
	}
	var warnings []string
	switch stage {
	case fleet.Shadow:
		warnings, err = m.planShadow(&next)
	case fleet.Canary:
		warnings, err = m.planCanary(&next, to)
	case fleet.Scheduled:
		next.At = v.EffectiveAt
	}
	if err != nil {
		return err
	}
	if stage == toEnforce {
		enforce(tx, v.Number)
	} else {
		setRollout(tx, &next)
	}
	*v, err = m.versions.Get(v.Number)
	v.Warnings = warnings
	return err
}

// setRollout makes r the current rollout, and audits the promotion.
func setRollout(tx *state.Tx, r *fleet.Rollout) {
	tx.Rollout = r
	tx.Burned = nil
	tx.Release()
	tx.Audit("version_promoted", versions.Subject(r.Version), audit.Details{
		"to":           r.Stage,
		"by":           r.By,
		"percent":      r.Percent,
		"include":      r.Include,
		"error_budget": r.Budget,
		"at":           r.At,
	})
}

func (m Manager) checkPromotable(v *versions.Version, stage fleet.Stage) error {
	tx := m.tx
	if v.State == versions.Enforced {
		return refusal.Conflict.New("version %d is already enforced", v.Number)
	}
	if err := checkOpen(v, tx.Enforced); err != nil {
		return err
	}
	switch {
	case tx.Rollout != nil && tx.Rollout.Version != v.Number:
		const format = "version %d is being rolled out (%s), and only one can be"
		return refusal.Conflict.New(format, tx.Rollout.Version, tx.Rollout.Stage).With(refusal.RolloutInProgress)
	case stage != fleet.Shadow && v.Review == nil:
		hint := refusal.Hint{Code: refusal.NotApproved, Version: v.Number, Name: v.Author}
		return refusal.Conflict.New("version %d is not approved", v.Number).WithHint(hint)
	case stage == fleet.Canary && v.EffectiveAt.After(tx.Now):
		start := v.EffectiveAt.Format(time.RFC3339)
		return refusal.Conflict.New("version %d may deny no one before %s", v.Number, start)
	}
	compiled, err := m.versions.Policy(v.Number)
	if err != nil {
		return err
	}
	if stage != fleet.Shadow {
		if err := m.checkReturn(v); err != nil {
			return err
		}
	}
	return m.tables.CheckPolicy(compiled)
}
