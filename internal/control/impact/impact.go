// Package impact says whether a version helped, by comparing two sets of requests.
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
	// LeastRequests is how many each side needs for a verdict.
	LeastRequests = 1000
	// listed is how many tenants, routes or regions a comparison names.
	listed = 20
)

// Kinds of comparison.
const (
	BeforeAndAfter = "before_and_after"
	CanaryAndRest  = "canary_and_rest"
)

// Report is a version's.
type Report struct {
	Version     int64        `json:"version"`
	Comparisons []Comparison `json:"comparisons"`
	// Notes say why a comparison is missing.
	Notes []string `json:"notes"`
}

// Side is the requests that one version answered in a span of time.
type Side struct {
	Version int64       `json:"version"`
	From    time.Time   `json:"from"`
	To      time.Time   `json:"to"`
	Rows    []fleet.Row `json:"-"`
}

// Comparison has the side without the version as Old, and that with it as New.
type Comparison struct {
	Kind string  `json:"kind"`
	Old  Side    `json:"old"`
	New  Side    `json:"new"`
	All  Section `json:"all"`
	// By has the busiest of each of Dimensions, if any request had one.
	By map[string][]Section `json:"by"`
}

// Section is a comparison over all requests, or over those of one tenant, route or region.
type Section struct {
	Name        string `json:"name"`
	OldRequests int64  `json:"old_requests"`
	NewRequests int64  `json:"new_requests"`
	// TooLittleData says that a side has under LeastRequests, and NoUpstreamData that a side has nothing from an upstream.
	TooLittleData  bool      `json:"too_little_data"`
	NoUpstreamData bool      `json:"no_upstream_data"`
	Measures       []Measure `json:"measures"`
}

// Dimensions are what a comparison is broken down by.
func Dimensions() []string { return []string{"tenant", "route", "region"} }

// Compare takes the sides with their rows.
func Compare(kind string, old, next Side) Comparison {
	c := Comparison{Kind: kind, Old: old, New: next, By: map[string][]Section{}}
	sums := func(name func(*fleet.Row) string) map[string]*[2]fleet.Counts {
		all := map[string]*[2]fleet.Counts{}
		for side, rows := range [][]fleet.Row{old.Rows, next.Rows} {
			for i := range rows {
				key := name(&rows[i])
				all[key] = cmp.Or(all[key], &[2]fleet.Counts{})
				all[key][side].Add(&rows[i].Counts)
			}
		}
		return all
	}
	c.All = newSection("", cmp.Or(sums(func(*fleet.Row) string { return "" })[""], &[2]fleet.Counts{}))
	for i, dimension := range Dimensions() {
		c.By[dimension] = busiest(
			sums(func(r *fleet.Row) string { return [...]string{r.Tenant, r.Route, r.Region}[i] }),
		)
	}
	return c
}

// busiest counts a denial tenfold, and sums the rest as others.
func busiest(sums map[string]*[2]fleet.Counts) []Section {
	sections := []Section{}
	if len(sums) == 1 && sums[""] != nil {
		return sections
	}
	weight := func(name string) int64 {
		c := sums[name]
		return c[0].Requests + c[1].Requests + 10*(c[0].Denied+c[1].Denied+c[0].Wrong+c[1].Wrong)
	}
	var others *[2]fleet.Counts
	for _, name := range slices.SortedFunc(maps.Keys(sums), func(a, b string) int { return cmp.Or(cmp.Compare(weight(b), weight(a)), strings.Compare(a, b)) }) {
		if len(sections) < listed && name != fleet.Others {
			sections = append(sections, newSection(name, sums[name]))
			continue
		}
		others = cmp.Or(others, &[2]fleet.Counts{})
		others[0].Add(&sums[name][0])
		others[1].Add(&sums[name][1])
	}
	if others != nil {
		sections = append(sections, newSection(fleet.Others, others))
	}
	return sections
}

func newSection(name string, sides *[2]fleet.Counts) Section {
	old := &sides[0]
	next := &sides[1]
	s := Section{
		Name:          name,
		OldRequests:   old.Requests,
		NewRequests:   next.Requests,
		TooLittleData: min(old.Requests, next.Requests) < LeastRequests,
	}
	s.NoUpstreamData = slices.ContainsFunc(
		sides[:],
		func(c fleet.Counts) bool { return c.Requests > c.Denied && c.Answers == 0 && len(c.Latency) == 0 },
	)
	s.Measures = measures(old, next)
	return s
}

// WriteCSV has a row for each measure of each section.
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
						fmt.Sprint(
							r.Version,
						),
						c.Kind,
						by,
						csvutil.Text(s.Name),
						fmt.Sprint(s.OldRequests),
						fmt.Sprint(s.NewRequests),
						m.Name,
						csvutil.Text(m.Outcome),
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
