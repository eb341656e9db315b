package control

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/limit/policy"
)

// longestSchedule is in years.
const longestSchedule = 100

// Proposal is a version to be.
type Proposal struct {
	policy.Document
	Reason string `json:"reason"`
	// Owner is by default the policy's, and else the author.
	Owner       string    `json:"owner,omitempty"`
	EffectiveAt time.Time `json:"effective_at,omitzero"`
	// Base, if given, must be the enforced version.
	Base int64 `json:"base,omitempty"`
	// Acknowledge must name each budget that the version starts afresh.
	Acknowledge []string `json:"acknowledge,omitempty"`
}

// Propose stores a version that denies no one until it is approved and promoted.
func (p *Plane) Propose(ctx context.Context, actor Actor, proposal Proposal) (Version, error) {
	return p.propose(ctx, actor, proposal, func(*tx, *Version) error { return nil })
}

// Apply proposes, self-approves and enforces, or does none of that. It is for emergencies, so it ends any rollout in its way.
func (p *Plane) Apply(ctx context.Context, actor Actor, proposal Proposal) (Version, error) {
	return p.propose(ctx, actor, proposal, func(t *tx, v *Version) error {
		var warnings []string
		if r := t.Rollout; r != nil && r.Version != v.Number {
			warnings = append(warnings, fmt.Sprintf("this ends the rollout of version %d (%s)", r.Version, r.Stage))
			t.endRollout(fmt.Sprintf("version %d was applied", v.Number))
		}
		if v.State == enforced {
			v.Unchanged = warnings == nil
			v.Warnings = warnings
			return nil
		}
		if err := t.review(v, approved, Verdict{Reason: proposal.Reason, SelfApprove: true}); err != nil {
			return err
		}
		err := t.promote(v, Promotion{To: toEnforce})
		v.Warnings = warnings
		return err
	})
}

func (p *Plane) propose(
	ctx context.Context,
	actor Actor,
	proposal Proposal,
	then func(*tx, *Version) error,
) (v Version, err error) {
	if err := cmp.Or(
		p.refuseInFileMode(),
		checkReason(proposal.Reason),
		checkText("owner", proposal.Owner, maxNameSize),
	); err != nil {
		return v, err
	}
	edited := cutBaseMark(&proposal.Document)
	if proposal.Base != 0 {
		edited = 0
	}
	compiled, err := compile(&proposal.Document)
	if err != nil {
		return v, err
	}
	if problems := compiled.ProposalProblems(); problems != nil {
		return v, invalidPolicy(problems)
	}
	err = p.changePolicy(ctx, actor, func(t *tx) error {
		if proposal.Base != 0 && proposal.Base != t.Enforced {
			return conflict(
				"conflict: the proposal is based on version %d, and version %d is enforced; start from that one (`weir policy show`)",
				proposal.Base,
				t.Enforced,
			)
		}
		if err := cmp.Or(
			t.checkEdited(edited, proposal.Document),
			t.checkEffective(proposal.EffectiveAt),
			t.checkSpelling(compiled.Lookup),
			t.checkColumns(compiled),
		); err != nil {
			return err
		}
		v = t.store(proposal, compiled)
		if v.State != enforced {
			if err := t.acknowledge(&v, compiled, proposal.Acknowledge); err != nil {
				return err
			}
		}
		warnings := t.warningsOf(&v, compiled)
		if err := then(t, &v); err != nil {
			return err
		}
		v.Warnings = append(warnings, v.Warnings...)
		return nil
	})
	return v, err
}

func (t *tx) checkEffective(at time.Time) error {
	switch {
	case at.IsZero():
	case !at.After(t.at):
		return invalid("the time to take effect, %s, has passed", at.UTC().Format(time.RFC3339))
	case at.After(t.at.AddDate(longestSchedule, 0, 0)):
		return invalid("the time to take effect is more than %d years off", longestSchedule)
	}
	return nil
}

// store finds a repeat, as from a CI job that ran twice, in place of storing it again.
func (t *tx) store(proposal Proposal, compiled *policy.Policy) Version {
	digest := digestOf(proposal.Document)
	for _, v := range t.versions(`digest = $1 AND (number = $2 OR base = $2 AND author = $3 AND reason = $4 AND effective_at = $5) ORDER BY number`,
		digest, t.Enforced, t.actor.Name, proposal.Reason, asTime{&proposal.EffectiveAt}) {
		if v.State != rejected && v.State != rolledBack {
			v.Unchanged = true
			return v
		}
	}
	var number int64
	t.get(`SELECT coalesce(max(number), 0) + 1 FROM versions`, nil, &number)
	base, _ := t.policy(t.Enforced) // without one, everything is new
	changes := policy.Diff(base, compiled)
	owner := storable(cmp.Or(strings.TrimSpace(proposal.Owner), compiled.Owner, t.actor.Name), maxNameSize)
	t.exec(
		`INSERT INTO versions (number, base, author, owner, reason, created_at, effective_at, digest, changes, document) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)`,
		number,
		t.Enforced,
		t.actor.Name,
		owner,
		proposal.Reason,
		asTime{&t.at},
		asTime{&proposal.EffectiveAt},
		digest,
		asJSON{changes},
		asJSON{proposal.Document},
	)
	t.exec(`INSERT INTO standings (version, review, past) VALUES ($1, 'null', '')`, number)
	t.audit("version_proposed", versionSubject(number), details{
		"reason":       proposal.Reason,
		"owner":        owner,
		"base":         t.Enforced,
		"digest":       digest,
		"effective_at": proposal.EffectiveAt,
		"changes":      inBrief(changes),
	})
	v, _ := t.version(number) // it was just stored
	return v
}

// inBrief bounds an audit entry. The version has the whole list.
func inBrief(changes []policy.Change) (lines []string) {
	const listed = 20
	for _, c := range changes[:min(len(changes), listed)] {
		lines = append(lines, storable(c.String(), 500))
	}
	if len(changes) > listed {
		lines = append(lines, fmt.Sprintf("and %d more", len(changes)-listed))
	}
	return lines
}

func (t *tx) warningsOf(v *Version, compiled *policy.Policy) (warnings []string) {
	for _, warning := range compiled.Warnings {
		warnings = append(warnings, warning.String())
	}
	if v.State == enforced {
		return warnings
	}
	for _, other := range t.versions(`base = $1 AND number <> $2 ORDER BY number DESC LIMIT 3`, t.Enforced, v.Number) {
		if other.State != rejected && other.State != rolledBack {
			warnings = append(
				warnings,
				fmt.Sprintf(
					"version %d by %s is open on the same base; once one is enforced, the other conflicts",
					other.Number,
					other.Author,
				),
			)
		}
	}
	// A copy of its own can take the rows and the exemptions.
	if grants := t.grants(); len(grants) > 0 || compiled.Lookup != nil {
		if own, err := t.document(v.Number).Compile(policy.Extras{Grants: grants}); err == nil {
			for _, err := range own.Voided {
				warnings = append(warnings, "temporary "+err.Error())
			}
			warnings = append(warnings, t.tableWarnings(own.Lookup)...)
		}
	}
	return warnings
}

// publish enforces a version that needs no review.
func (t *tx) publish(proposal Proposal, compiled *policy.Policy) int64 {
	v := t.store(proposal, compiled)
	if v.State != enforced {
		t.enforce(v.Number)
	} else if t.Rollout != nil {
		t.endRollout("the policy file was loaded")
	}
	return v.Number
}

func (t *tx) publishStarter() error {
	if t.Enforced != 0 {
		return nil
	}
	starter := Proposal{Document: policy.Document{Source: string(policy.Starter())}, Reason: "the starter policy"}
	compiled, err := compile(&starter.Document)
	if err == nil {
		t.publish(starter, compiled)
	}
	return err
}
