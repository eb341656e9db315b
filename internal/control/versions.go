package control

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"math"
	"net/http"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/policy"
)

// States of a version, besides the stages of a rollout. Some are an exemption's too.
const (
	proposed   = "proposed"
	approved   = "approved"
	rejected   = "rejected"
	enforced   = "enforced"
	superseded = "superseded"
	rolledBack = "rolled_back"
	// outdated was proposed on a version that is no longer the enforced one.
	outdated = "outdated"
)

// Version is an immutable policy, and what has become of it.
type Version struct {
	Number int64  `json:"version"`
	State  string `json:"state"`
	// Base was enforced when this one was proposed. It must still be for this one to be promoted.
	Base        int64           `json:"base"`
	Author      string          `json:"author"`
	Owner       string          `json:"owner"`
	Reason      string          `json:"reason"`
	CreatedAt   time.Time       `json:"created_at"`
	EffectiveAt time.Time       `json:"effective_at,omitzero"`
	Digest      string          `json:"digest"`
	Review      *Review         `json:"review,omitempty"`
	Changes     []policy.Change `json:"changes"`
	// Document is given only when one version is asked for.
	*policy.Document
	// Unchanged says that the call found its work already done.
	Unchanged bool     `json:"unchanged,omitempty"`
	Warnings  []string `json:"warnings,omitempty"`
}

// Proposal is a version to be.
type Proposal struct {
	policy.Document
	Reason string `json:"reason"`
	// Owner is by default the policy's, and else the author.
	Owner       string    `json:"owner,omitempty"`
	EffectiveAt time.Time `json:"effective_at,omitzero"`
	// Base, if given, must be the enforced version.
	Base int64 `json:"base,omitempty"`
}

func versionSubject(number int64) string { return fmt.Sprint("version ", number) }

func digestOf(d policy.Document) string {
	sum := sha256.Sum256([]byte(toJSON(d)))
	return hex.EncodeToString(sum[:])
}

// versions takes what follows WHERE.
func (t *tx) versions(where string, args ...any) []Version {
	all := list(t, `SELECT number, base, author, owner, reason, created_at, effective_at, digest, changes, review, past
		FROM versions JOIN standings ON version = number WHERE `+where, args, func(v *Version) []any {
		return with(&v.Number, &v.Base, &v.Author, &v.Owner, &v.Reason, asTime{&v.CreatedAt}, asTime{&v.EffectiveAt}, &v.Digest, asJSON{&v.Changes}, asJSON{&v.Review}, &v.State)
	})
	for i := range all {
		all[i].State = t.stateOf(&all[i])
	}
	return all
}

// stateOf finds the version's past in its State.
func (t *tx) stateOf(v *Version) string {
	switch {
	case v.Number == t.Enforced:
		return enforced
	case t.Rollout != nil && t.Rollout.Version == v.Number:
		return string(t.Rollout.Stage)
	case v.Review != nil && v.Review.Verdict == rejected:
		return rejected
	case v.State != "":
		return v.State
	case v.Base != t.Enforced:
		return outdated
	case v.Review != nil:
		return approved
	}
	return proposed
}

func (t *tx) version(number int64) (Version, error) {
	if found := t.versions(`number = $1`, number); len(found) == 1 {
		return found[0], nil
	}
	return Version{}, refusal(http.StatusNotFound, "there is no version %d", number)
}

func (t *tx) document(number int64) (d policy.Document) {
	t.get(`SELECT document FROM versions WHERE number = $1`, with(number), asJSON{&d})
	return d
}

// policy is shared, so its lookup must be given no rows.
func (t *tx) policy(number int64) (*policy.Policy, error) {
	const kept = 8
	var digest string
	if !t.get(`SELECT digest FROM versions WHERE number = $1`, with(number), &digest) {
		return nil, refusal(http.StatusNotFound, "there is no version %d", number)
	}
	t.mu.Lock()
	p := t.compiled[digest]
	t.mu.Unlock()
	if p != nil {
		return p, nil
	}
	p, err := t.document(number).Compile(policy.Extras{})
	if err != nil {
		return nil, conflict("this control plane cannot read version %d: %.500s", number, err)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.compiled) >= kept {
		clear(t.compiled)
	}
	t.compiled[digest] = p
	return p, nil
}

// compile also hides the document's secrets.
func compile(d *policy.Document) (*policy.Policy, error) {
	p, err := d.Compile(policy.Extras{})
	if err == nil {
		*d, err = p.HideSecrets(*d)
	}
	return p, invalidPolicy(err)
}

func (p *Plane) refuseInFileMode() error {
	if p.options.File != "" {
		return conflict("this node runs with --policy, so %s is the source of truth: change that file, or start the node without --policy", p.options.File)
	}
	return nil
}

// Propose stores a version that denies no one until it is approved and promoted.
func (p *Plane) Propose(ctx context.Context, actor Actor, proposal Proposal) (Version, error) {
	return p.propose(ctx, actor, proposal, func(*tx, *Version) error { return nil })
}

// Apply proposes, self-approves and enforces, or does none of that.
func (p *Plane) Apply(ctx context.Context, actor Actor, proposal Proposal) (Version, error) {
	return p.propose(ctx, actor, proposal, func(t *tx, v *Version) error {
		if v.State == enforced {
			return nil
		}
		if err := t.review(v, approved, Verdict{Reason: proposal.Reason, SelfApprove: true}); err != nil {
			return err
		}
		return t.promote(v, Promotion{To: toEnforce})
	})
}

func (p *Plane) propose(ctx context.Context, actor Actor, proposal Proposal, then func(*tx, *Version) error) (v Version, err error) {
	if err := cmp.Or(p.refuseInFileMode(), checkReason(proposal.Reason), checkText("owner", proposal.Owner, maxNameSize)); err != nil {
		return v, err
	}
	compiled, err := compile(&proposal.Document)
	if err != nil {
		return v, err
	}
	if problems := compiled.ProposalProblems(); problems != nil {
		return v, invalidPolicy(problems)
	}
	err = p.change(ctx, actor, func(t *tx) error {
		if proposal.Base != 0 && proposal.Base != t.Enforced {
			return conflict("conflict: the proposal is based on version %d, and version %d is enforced; start from that one (`weir policy show`)", proposal.Base, t.Enforced)
		}
		if at := proposal.EffectiveAt; !at.IsZero() && !at.After(t.at) {
			return invalid("the time to take effect, %s, has passed", at.UTC().Format(time.RFC3339))
		}
		v = t.store(proposal, compiled)
		warnings := t.warningsOf(&v, compiled)
		if err := then(t, &v); err != nil {
			return err
		}
		v.Warnings = append(warnings, v.Warnings...)
		return nil
	})
	return v, err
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
	changes, owner := policy.Diff(base, compiled), storable(cmp.Or(strings.TrimSpace(proposal.Owner), compiled.Owner, t.actor.Name), maxNameSize)
	t.exec(`INSERT INTO versions (number, base, author, owner, reason, created_at, effective_at, digest, changes, document) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)`,
		number, t.Enforced, t.actor.Name, owner, proposal.Reason, asTime{&t.at}, asTime{&proposal.EffectiveAt}, digest, toJSON(changes), toJSON(proposal.Document))
	t.exec(`INSERT INTO standings (version, review, past) VALUES ($1, 'null', '')`, number)
	t.audit("version_proposed", versionSubject(number), details{
		"reason": proposal.Reason, "owner": owner, "base": t.Enforced, "digest": digest, "effective_at": proposal.EffectiveAt, "changes": inBrief(changes),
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
			warnings = append(warnings, fmt.Sprintf("version %d by %s is open on the same base; once one is enforced, the other conflicts", other.Number, other.Author))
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

// RecordFile makes the policy file's content the enforced version, unless it already is.
func (p *Plane) RecordFile(ctx context.Context, d policy.Document) (number int64, err error) {
	compiled, err := compile(&d)
	if err != nil {
		return 0, err
	}
	err = p.change(ctx, fromFile, func(t *tx) error {
		number = t.publish(Proposal{Document: d, Reason: storable("loaded from "+p.options.File, maxReasonSize)}, compiled)
		return nil
	})
	return number, err
}

// History lists versions below a number, or with 0 from the latest, newest first.
func (p *Plane) History(ctx context.Context, before int64, most int) (all []Version, err error) {
	err = p.read(ctx, func(t *tx) error {
		all = t.versions(`number < $1 ORDER BY number DESC LIMIT $2`, cmp.Or(before, math.MaxInt64), most)
		return nil
	})
	return all, err
}

// Show gives a version with its document. 0 is the enforced one.
func (p *Plane) Show(ctx context.Context, number int64) (v Version, err error) {
	err = p.read(ctx, func(t *tx) (err error) {
		v, err = t.version(cmp.Or(number, t.Enforced))
		v.Document = new(t.document(v.Number))
		return err
	})
	return v, err
}

// Comparand is what to compare: a version or a document, against a version.
type Comparand struct {
	// From is by default the enforced version, or for that one and those before it, their base.
	From int64 `json:"from,omitempty"`
	// To is by default the version in rollout, and else the latest.
	To int64 `json:"to,omitempty"`
	policy.Document
}

// Diff is what changes from one version to another. To is 0 for a document.
type Diff struct {
	From    int64           `json:"from"`
	To      int64           `json:"to"`
	Changes []policy.Change `json:"changes"`
}

// Diff stores nothing.
func (p *Plane) Diff(ctx context.Context, c Comparand) (d Diff, err error) {
	var from, to *policy.Policy
	if c.Source != "" {
		if to, err = compile(&c.Document); err != nil {
			return d, err
		}
	}
	err = p.read(ctx, func(t *tx) (err error) {
		if d.From = cmp.Or(c.From, t.Enforced); to == nil {
			if d.To = c.To; d.To == 0 && t.Rollout != nil {
				d.To = t.Rollout.Version
			} else if d.To == 0 {
				t.get(`SELECT coalesce(max(number), 0) FROM versions`, nil, &d.To)
			}
			if to, err = t.policy(d.To); err != nil {
				return err
			}
			if c.From == 0 && d.To <= t.Enforced {
				t.get(`SELECT base FROM versions WHERE number = $1`, with(d.To), &d.From)
			}
		}
		if d.From != 0 {
			from, err = t.policy(d.From)
		}
		return err
	})
	if err == nil {
		d.Changes = policy.Diff(from, to)
	}
	return d, err
}
