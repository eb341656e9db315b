package rollout

import (
	"cmp"
	"fmt"
	"time"

	"github.com/weirhq/weir/internal/control/exemptions"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/review"
	"github.com/weirhq/weir/internal/control/versions"
	"github.com/weirhq/weir/internal/limit/policy"
)

// maxScheduleYears is how far ahead a version may be scheduled.
const maxScheduleYears = 100

// Draft is a proposal that has passed the checks which need no database.
type Draft struct {
	proposal versions.Proposal
	compiled *policy.Policy
	// marked is the version that the document's "based on version" comment named, or 0 if that need
	// not be checked.
	marked int64
}

// NewDraft checks and compiles a proposal, or returns a refusal. Compiling may be slow, so call it
// before the transaction begins.
func NewDraft(proposal versions.Proposal) (Draft, error) {
	if err := cmp.Or(refusal.CheckReason(proposal.Reason), refusal.CheckOwner(proposal.Owner)); err != nil {
		return Draft{}, err
	}
	marked := versions.CutBaseMark(&proposal.Document)
	if proposal.Base != 0 {
		marked = 0
	}
	compiled, err := versions.Compile(&proposal.Document)
	if err != nil {
		return Draft{}, err
	}
	if problems := compiled.ProposalProblems(); problems != nil {
		return Draft{}, refusal.IfInvalidPolicy(problems)
	}
	return Draft{proposal, compiled, marked}, nil
}

// Propose stores a draft as a version, and returns the version with its warnings.
func (m Manager) Propose(d Draft) (v versions.Version, err error) {
	if base := d.proposal.Base; base != 0 && base != m.tx.Enforced {
		const format = "conflict: the proposal is based on version %d, and version %d is enforced"
		return v, refusal.Conflict.New(format, base, m.tx.Enforced).With(refusal.StaleBase)
	}
	err = cmp.Or(
		m.versions.CheckBaseMark(d.marked, d.proposal.Document),
		checkEffectiveAt(d.proposal.EffectiveAt, m.tx.Now),
		m.tables.CheckPolicy(d.compiled),
	)
	if err != nil {
		return v, err
	}
	v = m.versions.Add(d.proposal, d.compiled)
	for _, warning := range d.compiled.Warnings {
		v.Warnings = append(v.Warnings, warning.String())
	}
	if v.State == versions.Enforced {
		return v, nil
	}
	if err := m.acknowledge(&v, d.compiled, d.proposal.Acknowledge); err != nil {
		return v, err
	}
	m.addWarnings(&v, d.compiled)
	return v, nil
}

// Apply proposes a draft, self-approves it and enforces it. It is meant for emergencies, so it ends
// the rollout of any other version.
func (m Manager) Apply(d Draft) (versions.Version, error) {
	v, err := m.Propose(d)
	if err != nil {
		return v, err
	}
	// Reviewing and promoting read the version again, which drops its warnings.
	warnings := v.Warnings
	hints := v.WarningHints
	r := m.tx.Rollout
	endsRollout := r != nil && r.Version != v.Number
	if endsRollout {
		warnings = append(warnings, fmt.Sprintf("this ends the rollout of version %d (%s)", r.Version, r.Stage))
		endRollout(m.tx, fmt.Sprintf("version %d was applied", v.Number))
	}
	if v.State == versions.Enforced {
		v.Unchanged = !endsRollout
	} else {
		err = m.review(&v, review.Approved, review.Request{Reason: d.proposal.Reason, SelfApprove: true})
		if err == nil {
			err = m.promote(&v, Promotion{To: toEnforce})
		}
	}
	v.Warnings = warnings
	v.WarningHints = hints
	return v, err
}

func checkEffectiveAt(at, now time.Time) error {
	switch {
	case at.IsZero():
	case !at.After(now):
		return refusal.Invalid.New("the time to take effect, %s, has passed", at.UTC().Format(time.RFC3339))
	case at.After(now.AddDate(maxScheduleYears, 0, 0)):
		return refusal.Invalid.New("the time to take effect is more than %d years off", maxScheduleYears)
	}
	return nil
}

// addWarnings adds warnings to v about other open proposals with the same base, about exemptions
// that v would void, and about the rows of v's lookup table.
func (m Manager) addWarnings(v *versions.Version, compiled *policy.Policy) {
	for _, other := range m.versions.Rivals(v.Number) {
		if other.State != versions.Rejected && other.State != versions.RolledBack {
			const format = "version %d by %s is open on the same base; once one is enforced, the other conflicts"
			v.Warnings = append(v.Warnings, fmt.Sprintf(format, other.Number, other.Author))
		}
	}
	grants := exemptions.Grants(m.tx)
	if len(grants) == 0 && compiled.Lookup == nil {
		return
	}
	// Only a private copy of the policy may be given the exemptions and the rows.
	private, err := m.versions.Document(v.Number).Compile(policy.Extras{Grants: grants})
	if err != nil {
		return
	}
	for _, voided := range private.Voided {
		v.Warnings = append(v.Warnings, "temporary "+voided.Error())
	}
	if private.Lookup == nil {
		return
	}
	warnings, hasRows := m.tables.TryRows(private.Lookup)
	v.Warnings = append(v.Warnings, warnings...)
	if !hasRows {
		warning := fmt.Sprintf("table %s has no rows, so every caller is unknown", private.Lookup.Table)
		v.Warnings = append(v.Warnings, warning)
		v.WarningHints = map[string]refusal.Hint{warning: {Code: refusal.EmptyTable}}
	}
}

// Publish stores and enforces a proposal that needs no review, such as the content of a policy
// file. It ends any rollout, and returns the version's number.
func (m Manager) Publish(proposal versions.Proposal, compiled *policy.Policy) int64 {
	v := m.versions.Add(proposal, compiled)
	if v.State != versions.Enforced {
		enforce(m.tx, v.Number)
	} else if m.tx.Rollout != nil {
		endRollout(m.tx, "the policy file was loaded")
	}
	return v.Number
}

// PublishStarter enforces the starter policy, unless a version is enforced already.
func (m Manager) PublishStarter() error {
	if m.tx.Enforced != 0 {
		return nil
	}
	document := policy.Document{Source: string(policy.Starter())}
	compiled, err := versions.Compile(&document)
	if err == nil {
		m.Publish(versions.Proposal{Document: document, Reason: "the starter policy"}, compiled)
	}
	return err
}
