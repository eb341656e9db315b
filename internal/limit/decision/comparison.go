package decision

import (
	"cmp"
	"maps"
	"slices"
	"strings"
)

// ListedDifferences is the most limits, and the most keys, that a Comparison lists.
const ListedDifferences = 100

// ByLookup takes the place of a limit's name in reports, for a request that the lookup denied.
const ByLookup = "(lookup)"

// Comparison sums up how a candidate policy in shadow would have decided, compared with the
// enforced policy.
type Comparison struct {
	// Run identifies this period of running the candidate in shadow. It is the same on every node.
	Run string `json:"run"`
	// Compared counts the requests that both policies decided.
	Compared int64 `json:"compared"`
	// Skipped counts the requests that were not compared, because the store was failing or too
	// slow.
	Skipped int64 `json:"skipped"`
	// NewlyDenied counts the requests that only the candidate would deny, and NewlyAdmitted the
	// requests that only the candidate would admit.
	NewlyDenied   int64 `json:"newly_denied"`
	NewlyAdmitted int64 `json:"newly_admitted"`
	// Limits and Keys break the differences down, largest first. A key's counts may be too low.
	Limits []Difference `json:"limits"`
	Keys   []Difference `json:"keys"`
}

// Add adds another node's comparison to c.
func (c *Comparison) Add(other Comparison) {
	c.Compared += other.Compared
	c.Skipped += other.Skipped
	c.NewlyDenied += other.NewlyDenied
	c.NewlyAdmitted += other.NewlyAdmitted
	c.Limits = DifferencesOf(c.Limits, other.Limits).Heaviest(ListedDifferences)
	c.Keys = DifferencesOf(c.Keys, other.Keys).Heaviest(ListedDifferences)
}

// Difference counts the requests whose decision a limit, or one key of a limit, would change.
type Difference struct {
	Limit         string `json:"limit"`
	Key           string `json:"key,omitempty"`
	NewlyDenied   int64  `json:"newly_denied"`
	NewlyAdmitted int64  `json:"newly_admitted"`
}

// Differences holds one Difference for each pair of a limit's name and a key.
type Differences map[[2]string]Difference

// DifferencesOf merges the lists, and sums the entries that have the same limit and key.
func DifferencesOf(lists ...[]Difference) Differences {
	ds := Differences{}
	for _, d := range slices.Concat(lists...) {
		ds.Add(d.Limit, d.Key, d)
	}
	return ds
}

// Add adds the counts of d to the entry for limit and key. It ignores d.Limit and d.Key.
func (ds Differences) Add(limit, key string, d Difference) {
	name := [2]string{limit, key}
	sum := ds[name]
	sum.Limit = limit
	sum.Key = key
	sum.NewlyDenied += d.NewlyDenied
	sum.NewlyAdmitted += d.NewlyAdmitted
	ds[name] = sum
}

// Heaviest returns at most n entries, those with the most changed decisions first.
func (ds Differences) Heaviest(n int) []Difference {
	all := slices.AppendSeq([]Difference{}, maps.Values(ds))
	slices.SortFunc(all, func(a, b Difference) int {
		return cmp.Or(
			cmp.Compare(b.NewlyDenied+b.NewlyAdmitted, a.NewlyDenied+a.NewlyAdmitted),
			strings.Compare(a.Limit, b.Limit),
			strings.Compare(a.Key, b.Key),
		)
	})
	return all[:min(n, len(all))]
}

// Burn counts the extra denials that a canary with an error budget has caused. They are found by
// running the enforced version in shadow on the canary's requests.
type Burn struct {
	// Run identifies the period for which the denials are counted. It is the same on every node.
	Run string `json:"run,omitempty"`
	// Requests counts the requests that the canary decided, and that were compared with the
	// enforced version.
	Requests int64 `json:"requests"`
	// Extra counts the denials beyond those that the enforced version would have given.
	Extra int64 `json:"extra_denials"`
}
