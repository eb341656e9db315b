package control

import (
	"context"
	"errors"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Check is what proposing a document would find.
type Check struct {
	Errors   yamlfile.Problems `json:"errors"`
	Warnings yamlfile.Problems `json:"warnings"`
	// Base is the enforced version, which Changes are from. They and Limits are empty if the document cannot be read.
	Base    int64            `json:"base"`
	Changes []policy.Change  `json:"changes"`
	Limits  []policy.Summary `json:"limits"`
}

// Check stores nothing, and a faulty document is no refusal, so an editor may ask as someone types.
func (p *Plane) Check(ctx context.Context, d policy.Document) (c Check, err error) {
	c = Check{
		Errors:   yamlfile.Problems{},
		Warnings: yamlfile.Problems{},
		Changes:  []policy.Change{},
		Limits:   []policy.Summary{},
	}
	compiled, err := compile(&d)
	if refused, ok := errors.AsType[*Refusal](err); ok {
		c.Errors = refused.Problems
		compiled = nil
	} else if err != nil {
		return c, err
	}
	err = p.read(ctx, func(t *tx) error {
		c.Base = t.Enforced
		if compiled != nil {
			base, _ := t.policy(t.Enforced) // without one, everything is new
			c.Errors = append(c.Errors, compiled.ProposalProblems()...)
			c.Warnings = append(c.Warnings, compiled.Warnings...)
			c.Changes, c.Limits = policy.Diff(base, compiled), compiled.Summaries(t.at)
		}
		return nil
	})
	return c, err
}
