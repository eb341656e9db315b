// Package impact says whether a policy version helped, by comparing two sets of requests. impact.go
// divides a comparison into sections, and measure.go has the measures and their statistical test.
package impact

import (
	"cmp"
	"encoding/csv"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/csvutil"
)

const (
	// LeastRequests is how many requests each of the two compared sets needs for a verdict.
	LeastRequests = 1000
	// listed is how many tenants, routes or regions a comparison names.
	listed = 20
)

// These are the kinds of comparison.
const (
	BeforeAndAfter = "before_and_after"
	CanaryAndRest  = "canary_and_rest"
)

// Report has the comparisons that can be made for one version.
type Report struct {
	Version     int64        `json:"version"`
	Comparisons []Comparison `json:"comparisons"`
	// Notes say why a comparison is missing.
	Notes []string `json:"notes"`
}

// Side is the set of requests that one version decided in a span of time.
type Side struct {
	Version int64       `json:"version"`
	From    time.Time   `json:"from"`
	To      time.Time   `json:"to"`
	Rows    []fleet.Row `json:"-"`
}

// Comparison compares the requests that were decided without a policy version (Old) to those that
// were decided with it (New).
type Comparison struct {
	Kind string  `json:"kind"`
	Old  Side    `json:"old"`
	New  Side    `json:"new"`
	All  Section `json:"all"`
	// By lists the busiest tenants, routes and regions, under the names that Dimensions returns. A
	// list is empty if no request had that label.
	By map[string][]Section `json:"by"`
}

// Section is a comparison over all requests, or over those of one tenant, route or region.
type Section struct {
	Name        string `json:"name"`
	OldRequests int64  `json:"old_requests"`
	NewRequests int64  `json:"new_requests"`
	// TooLittleData is true if the old or the new set has fewer than LeastRequests requests.
	TooLittleData bool `json:"too_little_data"`
	// NoUpstreamData is true if the old or the new set has admitted requests, but no status or
	// latency from an upstream.
	NoUpstreamData bool      `json:"no_upstream_data"`
	Measures       []Measure `json:"measures"`
}

// Dimensions returns the names of the labels by which a comparison is broken down.
func Dimensions() []string { return []string{"tenant", "route", "region"} }

// Compare compares two sets of requests, whose Rows must be set. The kind is BeforeAndAfter or
// CanaryAndRest.
func Compare(kind string, old, next Side) Comparison {
	sumBy := func(nameOf func(*fleet.Row) string) map[string]*pair {
		sums := map[string]*pair{}
		sumOf := func(r *fleet.Row) *pair {
			name := nameOf(r)
			if sums[name] == nil {
				sums[name] = &pair{}
			}
			return sums[name]
		}
		for i := range old.Rows {
			sumOf(&old.Rows[i]).old.Add(&old.Rows[i].Counts)
		}
		for i := range next.Rows {
			sumOf(&next.Rows[i]).next.Add(&next.Rows[i].Counts)
		}
		return sums
	}
	total := sumBy(func(*fleet.Row) string { return "" })[""]
	return Comparison{
		Kind: kind,
		Old:  old,
		New:  next,
		All:  newSection("", cmp.Or(total, &pair{})),
		By: map[string][]Section{
			"tenant": busiest(sumBy(func(r *fleet.Row) string { return r.Tenant })),
			"route":  busiest(sumBy(func(r *fleet.Row) string { return r.Route })),
			"region": busiest(sumBy(func(r *fleet.Row) string { return r.Region })),
		},
	}
}

// pair holds the counts of the old and the new set of requests, in total or for one tenant, route
// or region.
type pair struct{ old, next fleet.Counts }

// weight returns the score that ranks a tenant, route or region: its requests, plus ten for each
// denial and ten for each denial that is marked as wrong.
func (p *pair) weight() int64 {
	return p.old.Requests + p.next.Requests + 10*(p.old.Denied+p.next.Denied+p.old.Wrong+p.next.Wrong)
}

// busiest returns a section for each of the tenants, routes or regions with the highest weight, and
// one more that sums the rest. It returns no section if sums has only the empty name.
func busiest(sums map[string]*pair) []Section {
	sections := []Section{}
	if len(sums) == 1 && sums[""] != nil {
		return sections
	}
	names := slices.SortedFunc(maps.Keys(sums), func(a, b string) int {
		return cmp.Or(cmp.Compare(sums[b].weight(), sums[a].weight()), strings.Compare(a, b))
	})
	var others *pair
	for _, name := range names {
		if len(sections) < listed && name != fleet.Others {
			sections = append(sections, newSection(name, sums[name]))
			continue
		}
		others = cmp.Or(others, &pair{})
		others.old.Add(&sums[name].old)
		others.next.Add(&sums[name].next)
	}
	if others != nil {
		sections = append(sections, newSection(fleet.Others, others))
	}
	return sections
}

func newSection(name string, p *pair) Section {
	lacksUpstreamData := func(c *fleet.Counts) bool {
		return c.Requests > c.Denied && c.Responses == 0 && len(c.Latency) == 0
	}
	return Section{
		Name:           name,
		OldRequests:    p.old.Requests,
		NewRequests:    p.next.Requests,
		TooLittleData:  min(p.old.Requests, p.next.Requests) < LeastRequests,
		NoUpstreamData: lacksUpstreamData(&p.old) || lacksUpstreamData(&p.next),
		Measures:       measures(&p.old, &p.next),
	}
}

// WriteCSV writes the report to w as CSV, with a header and a row for each measure of each section.
func (r *Report) WriteCSV(w io.Writer) error {
	records := [][]string{
		strings.Fields("version comparison by name old_requests new_requests measure outcome unit old new verdict"),
	}
	number := func(n *float64) string {
		if n == nil {
			return ""
		}
		return strconv.FormatFloat(*n, 'f', -1, 64)
	}
	for _, c := range r.Comparisons {
		for _, by := range append([]string{"all"}, Dimensions()...) {
			sections := c.By[by]
			if by == "all" {
				sections = []Section{c.All}
			}
			for _, s := range sections {
				for _, m := range s.Measures {
					records = append(records, []string{
						fmt.Sprint(r.Version),
						c.Kind,
						by,
						csvutil.EscapeFormula(s.Name),
						fmt.Sprint(s.OldRequests),
						fmt.Sprint(s.NewRequests),
						m.Name,
						csvutil.EscapeFormula(m.Outcome),
						m.Unit,
						number(m.Old),
						number(m.New),
						string(m.Verdict),
					})
				}
			}
		}
	}
	return csv.NewWriter(w).WriteAll(records)
}
