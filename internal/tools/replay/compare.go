package replay

import (
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Comparison is what an older policy would have done with the same requests, and how the new one differs.
type Comparison struct {
	Allowed int64         `json:"allowed"`
	Denied  int64         `json:"denied"`
	Limits  []LimitReport `json:"limits"`
	// Changes is the difference between the files.
	Changes       []policy.Change `json:"changes"`
	NewlyDenied   int64           `json:"newly_denied"`
	NewlyAdmitted int64           `json:"newly_admitted"`
	// ByLimit and ByKey go by the limit that denied, in either policy. A key's counts may be too low if very many differ.
	ByLimit []engine.Difference `json:"by_limit"`
	ByKey   []engine.Difference `json:"by_key"`
}

type comparison struct{ limits, keys engine.Differences }

// add takes the decision that denied, and its policy.
func (c *comparison) add(p *policy.Policy, denial *engine.Decision, d engine.Difference) {
	if c.limits == nil {
		c.limits = engine.Differences{}
		c.keys = engine.Differences{}
	}
	l := denial.Deciding
	if l == nil {
		c.limits.Add(engine.ByLookup, "", d)
		return
	}
	c.limits.Add(l.Limit.Name, "", d)
	c.keys.Add(l.Limit.Name, p.DescribeKey(l.Limit, l.Key), d)
	if len(c.keys) > maxTrackedKeys {
		c.keys = engine.DifferencesOf(c.keys.Heaviest(maxTrackedKeys / 2))
	}
}

func (c *comparison) report(old *Report, top int, changes []policy.Change) *Comparison {
	r := &Comparison{
		Allowed: old.Allowed,
		Denied:  old.Denied,
		Limits:  old.Limits,
		Changes: changes,
		ByLimit: c.limits.Heaviest(len(c.limits)),
		ByKey:   c.keys.Heaviest(top),
	}
	for _, d := range r.ByLimit {
		r.NewlyDenied = r.NewlyDenied + d.NewlyDenied
		r.NewlyAdmitted = r.NewlyAdmitted + d.NewlyAdmitted
	}
	return r
}

func (c *Comparison) print(line func(string, ...any), requests int64) {
	line(
		"\nThe old policy denies %d (%s). The new one denies %d that it admits, and admits %d that it denies.",
		c.Denied,
		share(c.Denied, requests),
		c.NewlyDenied,
		c.NewlyAdmitted,
	)
	if len(c.ByLimit) == 0 {
		return
	}
	line("\nLimit\tKey\tNewly denied\tNewly admitted")
	for _, l := range c.ByLimit {
		line("%s\t\t%d\t%d", l.Limit, l.NewlyDenied, l.NewlyAdmitted)
		for _, key := range c.ByKey {
			if key.Limit == l.Limit {
				line("\t%.200s\t%d\t%d", key.Key, key.NewlyDenied, key.NewlyAdmitted)
			}
		}
	}
}
