package control

import (
	"context"
	"errors"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/control/access"
	"github.com/weirhq/weir/internal/control/policyfile"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/review"
	"github.com/weirhq/weir/internal/control/rollout"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/versions"
	"github.com/weirhq/weir/internal/limit/policy"
)

// This file has the Plane's methods for the policy's versions and their rollout.

// History returns up to most versions with numbers below before, newest first, without their
// documents. If before is 0, it starts with the latest version.
func (p *Plane) History(ctx context.Context, before int64, most int) ([]Version, error) {
	return query(ctx, p, func(tx *state.Tx) ([]Version, error) { return p.versions(tx).History(before, most), nil })
}

// Show returns a version with its document. The number 0 means the enforced version.
func (p *Plane) Show(ctx context.Context, number int64) (Version, error) {
	return query(ctx, p, func(tx *state.Tx) (Version, error) { return p.versions(tx).Show(number) })
}

// Diff compares a version, or a document, with a version. It stores nothing.
func (p *Plane) Diff(ctx context.Context, request DiffRequest) (d Diff, err error) {
	var compiled *policy.Policy
	if request.Source != "" {
		compiled, err = versions.Compile(&request.Document)
		if err != nil {
			return d, err
		}
	}
	return query(ctx, p, func(tx *state.Tx) (Diff, error) { return p.versions(tx).Diff(request, compiled) })
}

// Check returns what proposing a document would find, and stores nothing. A document's mistakes are
// a part of the result and not a refusal, so an editor can call Check as someone types.
func (p *Plane) Check(ctx context.Context, d policy.Document) (Check, error) {
	var problems yamlfile.Problems
	compiled, err := versions.Compile(&d)
	if refused, ok := errors.AsType[*Refusal](err); ok {
		problems = refused.Problems
		compiled = nil
	} else if err != nil {
		return Check{}, err
	}
	return query(ctx, p, func(tx *state.Tx) (Check, error) { return p.versions(tx).Check(compiled, problems), nil })
}

// Propose stores and returns a new version, which denies no one until it is approved and promoted.
func (p *Plane) Propose(ctx context.Context, actor Actor, proposal Proposal) (Version, error) {
	draft, err := p.draft(proposal)
	if err != nil {
		return Version{}, err
	}
	return changePolicy(ctx, p, actor, func(m rollout.Manager) (Version, error) { return m.Propose(draft) })
}

// Apply proposes a version, self-approves it and enforces it, all in one transaction. It is meant
// for emergencies, so it ends the rollout of any other version.
func (p *Plane) Apply(ctx context.Context, actor Actor, proposal Proposal) (Version, error) {
	draft, err := p.draft(proposal)
	if err != nil {
		return Version{}, err
	}
	return changePolicy(ctx, p, actor, func(m rollout.Manager) (Version, error) { return m.Apply(draft) })
}

// draft checks and compiles a proposal. It refuses at once if this control plane has a policy file,
// which rules out proposals.
func (p *Plane) draft(proposal Proposal) (rollout.Draft, error) {
	if err := p.file.CheckNoOwnFile(); err != nil {
		return rollout.Draft{}, err
	}
	return rollout.NewDraft(proposal)
}

// Approve allows a version to be promoted to a canary or enforced, and returns the version.
func (p *Plane) Approve(ctx context.Context, actor Actor, number int64, verdict Verdict) (Version, error) {
	return changePolicy(ctx, p, actor, func(m rollout.Manager) (Version, error) {
		return m.Review(number, review.Approved, verdict)
	})
}

// Reject turns a version down for good, ends its rollout if it has one, and returns the version.
func (p *Plane) Reject(ctx context.Context, actor Actor, number int64, verdict Verdict) (Version, error) {
	return changePolicy(ctx, p, actor, func(m rollout.Manager) (Version, error) {
		return m.Review(number, review.Rejected, verdict)
	})
}

// Promote puts a version in shadow or in canary, or enforces it, and returns the version.
func (p *Plane) Promote(ctx context.Context, actor Actor, number int64, to Promotion) (Version, error) {
	return changePolicy(ctx, p, actor, func(m rollout.Manager) (Version, error) { return m.Promote(number, to) })
}

// PreviewRollback returns what Rollback would do, and changes nothing.
func (p *Plane) PreviewRollback(ctx context.Context) (Rollback, error) {
	if err := p.file.CheckNoOwnFile(); err != nil {
		return Rollback{}, err
	}
	return query(ctx, p, func(tx *state.Tx) (Rollback, error) { return p.rollouts(tx).PlanRollback(0) })
}

// Rollback ends the rollout if there is one. Otherwise it returns to the version that was enforced
// before the present one.
func (p *Plane) Rollback(ctx context.Context, actor Actor, request RollbackRequest) (Rollback, error) {
	if err := refusal.CheckOptionalReason(request.Reason); err != nil {
		return Rollback{}, err
	}
	return changePolicy(ctx, p, actor, func(m rollout.Manager) (Rollback, error) { return m.RollBack(request) })
}

// changePolicy runs do in a write transaction that changes policy versions. It refuses if a policy
// file is the source of truth, for this control plane or for another on the same database.
func changePolicy[T any](ctx context.Context, p *Plane, actor Actor, do func(rollout.Manager) (T, error)) (T, error) {
	var none T
	if err := p.file.CheckNoOwnFile(); err != nil {
		return none, err
	}
	return update(ctx, p, actor, func(tx *state.Tx) (T, error) {
		if err := policyfile.CheckNoOtherFile(tx); err != nil {
			return none, err
		}
		return do(p.rollouts(tx))
	})
}

// RecordFile makes the policy file's document d the enforced version, unless it already is. It
// stores csv, the content of the lookup's file, in the same transaction. It returns a *Refusal if
// the file may not take over the database.
func (p *Plane) RecordFile(ctx context.Context, d policy.Document, csv []byte) (Recorded, error) {
	content, err := policyfile.Parse(d, csv)
	if err != nil {
		return Recorded{}, err
	}
	done, err := update(ctx, p, access.File, func(tx *state.Tx) (Recorded, error) {
		return p.file.Record(tx, p.rollouts(tx), content)
	})
	if err == nil || !p.db.IsSQLite() || content.HasRows() {
		return done, err
	}
	// On a disk that takes no writes, a file that has not changed keeps its number.
	number, _ := query(ctx, p, func(tx *state.Tx) (int64, error) {
		return p.file.RecordedAs(tx, p.versions(tx), content), nil
	})
	if number == 0 {
		return done, err
	}
	return Recorded{Version: number}, nil
}

// CheckTakeover returns the *Refusal that RecordFile would, but writes nothing, not even a
// migration. It returns nil if the database cannot be read, since RecordFile checks again.
func (p *Plane) CheckTakeover(ctx context.Context) error {
	if p.db.IsSQLite() && !p.db.HasFile() {
		return nil
	}
	tx, err := p.beginRead(ctx)
	if err != nil {
		return nil
	}
	defer tx.Abort()
	if refused, ok := errors.AsType[*Refusal](tx.ErrOr(p.file.CheckTakeover(tx))); ok {
		return refused
	}
	return nil
}
