package replay

import (
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Comparison tells what an older policy would have done with the same requests, and how the new
// policy differs. Allowed, Denied and Limits describe the older policy.
type Comparison struct {
	Allowed int64         `json:"allowed"`
	Denied  int64         `json:"denied"`
	Limits  []LimitReport `json:"limits"`
	// Changes lists the differences between the two policy files.
	Changes       []policy.Change `json:"changes"`
	NewlyDenied   int64           `json:"newly_denied"`
	NewlyAdmitted int64           `json:"newly_admitted"`
	// ByLimit and ByKey attribute each changed decision to the limit that denied the request, in
	// whichever policy did. The counts in ByKey may be too low if very many keys differ.
	ByLimit []decision.Difference `json:"by_limit"`
	ByKey   []decision.Difference `json:"by_key"`
}

// comparison counts the requests that the two policies decide differently, by limit and by key.
type comparison struct{ limits, keys decision.Differences }

// add counts one request that the two policies decide differently. denial is the decision of p, the
// policy that denied the request.
func (c *comparison) add(p *policy.Policy, denial *decision.Decision, d decision.Difference) {
	if c.limits == nil {
		c.limits = decision.Differences{}
		c.keys = decision.Differences{}
	}
	l := denial.Deciding
	if l == nil {
		c.limits.Add(decision.ByLookup, "", d)
		return
	}
	c.limits.Add(l.Limit.Name, "", d)
	c.keys.Add(l.Limit.Name, p.DescribeKey(l.Limit, l.Key), d)
	if len(c.keys) > maxTrackedKeys {
		c.keys = decision.DifferencesOf(c.keys.Heaviest(maxTrackedKeys / 2))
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
		r.NewlyDenied += d.NewlyDenied
		r.NewlyAdmitted += d.NewlyAdmitted
	}
	return r
}

func (c *Comparison) print(line func(string, ...any), requests int64) {
	line(
		"\nThe old policy denies %d (%s). The new one denies %d that it admits, and admits %d that it denies.",
		c.Denied,
		formatShare(c.Denied, requests),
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
