package versions

import (
	"cmp"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/policy"
)

// PreviewPromotion sets v.Changes and v.Unacknowledged to what promoting v would do now, unless v
// can no longer be promoted. It recomputes the changes, because an earlier release of Weir may have
// stored a different account of their effect on counters.
func (s Store) PreviewPromotion(v *Version) {
	if v.Base != s.tx.Enforced || v.State == Rejected {
		return
	}
	if old, next, err := s.EnforcedAnd(v.Number); err == nil {
		v.Changes = policy.Diff(old, next)
		v.Unacknowledged = Unacknowledged(policy.BudgetResets(old, next), v.Acknowledged)
	}
}

// DiffRequest asks how a version, or a document that is not stored, differs from a version.
type DiffRequest struct {
	// From defaults to the enforced version. If To is the enforced version or older, From defaults
	// to the version that was enforced when To was proposed.
	From int64 `json:"from,omitempty"`
	// To defaults to the version being rolled out, and otherwise to the latest version.
	To int64 `json:"to,omitempty"`
	// Document, if it has a source, takes the place of To.
	policy.Document
}

// Diff lists the changes from one version to another. To is 0 if the target is a document.
type Diff struct {
	From    int64           `json:"from"`
	To      int64           `json:"to"`
	Changes []policy.Change `json:"changes"`
}

// Diff returns the comparison that request asks for. The policy to is the request's compiled
// document, or nil if the request has none.
func (s Store) Diff(request DiffRequest, to *policy.Policy) (d Diff, err error) {
	tx := s.tx
	d.From = cmp.Or(request.From, tx.Enforced)
	if to == nil {
		d.To = request.To
		if d.To == 0 && tx.Rollout != nil {
			d.To = tx.Rollout.Version
		} else if d.To == 0 {
			tx.Get(`SELECT coalesce(max(number), 0) FROM versions`, nil, &d.To)
		}
		to, err = s.Policy(d.To)
		if err != nil {
			return d, err
		}
		if request.From == 0 && d.To <= tx.Enforced {
			tx.Get(`SELECT base FROM versions WHERE number = $1`, []any{d.To}, &d.From)
		}
	}
	var from *policy.Policy
	if d.From != 0 {
		from, err = s.Policy(d.From)
		if err != nil {
			return d, err
		}
	}
	d.Changes = policy.Diff(from, to)
	return d, nil
}

// Check lists the problems and changes that proposing a policy document would find. Its lists are
// never nil.
type Check struct {
	Errors   yamlfile.Problems `json:"errors"`
	Warnings yamlfile.Problems `json:"warnings"`
	// Base is the enforced version.
	Base int64 `json:"base"`
	// Changes lists the differences from the version Base to the document. Changes and Limits are
	// empty if the document does not compile.
	Changes []policy.Change  `json:"changes"`
	Limits  []policy.Summary `json:"limits"`
}

// Check returns what proposing a document would find. The caller passes either the compiled
// document, or nil and the problems that kept it from compiling.
func (s Store) Check(compiled *policy.Policy, problems yamlfile.Problems) Check {
	c := Check{
		Errors:   append(yamlfile.Problems{}, problems...),
		Warnings: yamlfile.Problems{},
		Base:     s.tx.Enforced,
		Changes:  []policy.Change{},
		Limits:   []policy.Summary{},
	}
	if compiled == nil {
		return c
	}
	base, _ := s.Policy(s.tx.Enforced) // Without a base, every limit counts as new.
	c.Errors = append(c.Errors, compiled.ProposalProblems()...)
	c.Warnings = append(c.Warnings, compiled.Warnings...)
	c.Changes = policy.Diff(base, compiled)
	c.Limits = compiled.Summaries(s.tx.Now)
	return c
}
