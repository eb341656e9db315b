package control

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	toEnforce   = "enforce"
	maxIncluded = 1000
)

// Promotion says where a version goes. A canary keeps the settings that it leaves out.
type Promotion struct {
	To      string   `json:"to"`
	Percent *float64 `json:"percent,omitempty"`
	By      string   `json:"by,omitempty"`
	Include []string `json:"include,omitzero"`
	// ErrorBudget is the percentage of its requests that a canary may newly deny before it is rolled back.
	ErrorBudget *float64 `json:"error_budget,omitempty"`
	// Acknowledge is as in a Proposal, for a version that was rolled back or that an earlier release stored.
	Acknowledge []string `json:"acknowledge,omitempty"`
}

// Promote takes a version to shadow, to a canary, or into force.
func (p *Plane) Promote(ctx context.Context, actor Actor, number int64, to Promotion) (Version, error) {
	return p.changeVersion(ctx, actor, number, func(t *tx, v *Version) error { return t.promote(v, to) })
}

func (t *tx) promote(v *Version, to Promotion) (err error) {
	stage := fleet.Stage(to.To)
	early := v.EffectiveAt.After(t.at)
	switch {
	case stage != fleet.Shadow && stage != fleet.Canary && to.To != toEnforce:
		return invalid("promote to shadow, canary or enforce, not %.64q", to.To)
	case stage != fleet.Canary && (to.Percent != nil || to.By != "" || to.Include != nil || to.ErrorBudget != nil):
		return invalid("percent, by, include and an error budget are for a canary")
	case to.To == toEnforce && early:
		stage = fleet.Scheduled
	}
	v.Unchanged = v.State == enforced && to.To == toEnforce || v.State == string(stage) && stage != fleet.Canary
	if v.Unchanged {
		return nil
	}
	if err := t.checkPromotable(v, stage); err != nil {
		return err
	}
	if stage != fleet.Shadow || to.Acknowledge != nil {
		next, _ := t.policy(v.Number) // checkPromotable has read it
		if err := t.acknowledge(v, next, to.Acknowledge); err != nil {
			return err
		}
	}
	next := fleet.Rollout{Version: v.Number, Stage: stage, Since: t.at}
	if t.Rollout != nil {
		next.Run = t.Rollout.Run
	}
	var warnings []string
	switch stage {
	case fleet.Shadow:
		warnings, err = t.planShadow(&next)
	case fleet.Canary:
		warnings, err = t.planCanary(&next, to)
	case fleet.Scheduled:
		next.At = v.EffectiveAt
	}
	switch {
	case err != nil:
		return err
	case stage == toEnforce:
		t.enforce(v.Number)
	default:
		t.Rollout = &next
		t.Burned = nil
		t.released()
		t.audit(
			"version_promoted",
			versionSubject(v.Number),
			details{
				"to":           stage,
				"by":           next.By,
				"percent":      next.Percent,
				"include":      next.Include,
				"error_budget": next.Budget,
				"at":           next.At,
			},
		)
	}
	*v, err = t.version(v.Number)
	v.Warnings = warnings
	return err
}

func (t *tx) checkPromotable(v *Version, stage fleet.Stage) error {
	if v.State == enforced {
		return conflict("version %d is already enforced", v.Number)
	}
	switch err := t.checkOpen(v); {
	case err != nil:
		return err
	case t.Rollout != nil && t.Rollout.Version != v.Number:
		return conflict(
			"version %d is being rolled out (%s), and only one can be; `weir policy rollback` ends that",
			t.Rollout.Version,
			t.Rollout.Stage,
		)
	case stage != fleet.Shadow && v.Review == nil:
		return conflict(
			"version %d is not approved; someone other than %s must run `weir policy approve %[1]d`",
			v.Number,
			v.Author,
		)
	case stage == fleet.Canary && v.EffectiveAt.After(t.at):
		return conflict("version %d may deny no one before %s", v.Number, v.EffectiveAt.Format(time.RFC3339))
	}
	p, err := t.policy(v.Number)
	if err != nil {
		return err
	}
	if stage != fleet.Shadow {
		if err := t.checkReturn(v); err != nil {
			return err
		}
	}
	return cmp.Or(t.checkSpelling(p.Lookup), t.checkColumns(p))
}

func (t *tx) both(candidate int64) (old, next *policy.Policy, err error) {
	old, err = t.policy(t.Enforced)
	if err == nil {
		next, err = t.policy(candidate)
	}
	return old, next, err
}

func (t *tx) planShadow(r *fleet.Rollout) (warnings []string, err error) {
	old, next, err := t.both(r.Version)
	if err != nil {
		return nil, err
	}
	if name := policy.Exposed(old, next); name != "" {
		return nil, conflict(
			"version %d does not keep %s secret, so a shadow, which needs no approval, would store its values in the clear",
			r.Version,
			policy.Printable(name),
		)
	}
	if !policy.ReadsAlike(old, next) {
		warnings = append(
			warnings,
			fmt.Sprintf(
				"the versions read requests differently, and forward-auth and middleware go by version %d's attributes, jwt and trusted_proxies until this one is enforced",
				t.Enforced,
			),
		)
	}
	r.Run = rand.Text()
	t.exec(`DELETE FROM comparisons`)
	return warnings, nil
}

func (t *tx) planCanary(r *fleet.Rollout, to Promotion) (warnings []string, err error) {
	old, next, err := t.both(r.Version)
	if err != nil {
		return nil, err
	}
	if was := t.Rollout; was != nil && was.Stage == fleet.Canary && cmp.Or(to.By, was.By) == was.By {
		*r = *was
	} else if was != nil {
		r.Budget = was.Budget
	}
	r.By = cmp.Or(to.By, r.By)
	if to.Percent != nil {
		r.Percent = *to.Percent
	}
	if to.Include != nil {
		r.Include = nil
	}
	for _, value := range to.Include {
		if err := checkText("value to include", value, policy.MaxValueSize); err != nil {
			return nil, err
		}
		value = strings.TrimSpace(value)
		if value != "" {
			r.Include = append(r.Include, next.Spell(r.By, value))
		}
	}
	switch {
	case r.By == "":
		return nil, invalid("a canary needs --by, the attribute that tells callers apart")
	case r.Percent < 0 || r.Percent > 100:
		return nil, invalid("the percentage must be from 0 to 100")
	case r.Percent == 0 && r.Include == nil:
		return nil, invalid("a canary needs a --percent above 0, or values to --include")
	case len(r.Include) > maxIncluded:
		return nil, invalid("a canary includes at most %d values", maxIncluded)
	}
	if err := checkText("attribute", r.By, maxNameSize); err != nil {
		return nil, err
	}
	if err := policy.CheckCanary(old, next, r.By); err != nil {
		return nil, conflict("version %d cannot have a canary by %s: %v", r.Version, policy.Printable(r.By), err)
	}
	if !old.Reads(r.By) && !next.Reads(r.By) {
		warnings = append(
			warnings,
			fmt.Sprintf(
				"neither version uses %s, and a request without it stays out of the canary",
				policy.Printable(r.By),
			),
		)
	}
	for _, l := range policy.Changed(old, next) {
		if !slices.Contains(next.Per(l), r.By) && len(warnings) < 10 {
			warnings = append(
				warnings,
				fmt.Sprintf(
					"limit %s is not counted by %s, so the canary shows only a part of what it will do",
					policy.Printable(l.Name),
					policy.Printable(r.By),
				),
			)
		}
	}
	return warnings, t.planGuard(r, to.ErrorBudget)
}

func (t *tx) setPast(number int64, past string) {
	t.exec(`UPDATE standings SET past = $1 WHERE version = $2`, past, number)
}

func (t *tx) enforce(number int64) {
	t.setPast(t.Enforced, superseded)
	t.audit("version_enforced", versionSubject(number), details{"replaces": t.Enforced})
	t.Enforced = number
	t.Rollout = nil
	t.Burned = nil
	t.released()
}

func (t *tx) endRollout(reason string) {
	if t.Rollout.Stage == fleet.Canary {
		t.markRolledBack(t.Rollout.Version)
	}
	t.audit("rollout_ended", versionSubject(t.Rollout.Version), details{"stage": t.Rollout.Stage, "reason": reason})
	t.Rollout = nil
	t.released()
}

// settle records what nodes have by now done by themselves.
func (t *tx) settle() {
	if t.Due.IsZero() || t.at.Before(t.Due) {
		return
	}
	if r := t.Rollout; r != nil && r.Stage == fleet.Scheduled && !t.at.Before(r.At) {
		t.enforce(r.Version)
	}
	t.expireExemptions()
	t.expireForces()
	t.released()
}

func (t *tx) nextDue() (due time.Time) {
	t.get(
		`SELECT coalesce(min(expires_at), 0) FROM exemptions WHERE state IN ($1, $2)`,
		with(proposed, active),
		asTime{&due},
	)
	for _, f := range t.Forces {
		if due.IsZero() || f.Expires.Before(due) {
			due = f.Expires
		}
	}
	if r := t.Rollout; r != nil && r.Stage == fleet.Scheduled && (due.IsZero() || r.At.Before(due)) {
		return r.At
	}
	return due
}
