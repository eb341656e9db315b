package impact

import (
	"encoding/csv"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/limit/decision"
)

func side(rows ...fleet.Row) Side { return Side{Rows: rows} }

func row(tenant string, c fleet.Counts, latencies map[time.Duration]int) fleet.Row {
	for took, n := range latencies {
		for range n {
			c.AddLatency(took)
		}
	}
	return fleet.Row{RowKey: fleet.RowKey{Labels: decision.Labels{Tenant: tenant}}, Counts: c}
}

func words(s Section) string {
	var all []string
	for _, m := range s.Measures {
		figure := func(n *float64) any {
			if n == nil {
				return "-"
			}
			return *n
		}
		all = append(all, fmt.Sprint(m.Name, m.Outcome, " ", figure(m.Old), " ", figure(m.New), " ", m.Verdict))
	}
	return fmt.Sprint(s.TooLittleData, s.NoUpstreamData, "\n", strings.Join(all, "\n"))
}

func TestVerdicts(t *testing.T) {
	busy := row("", fleet.Counts{Requests: 100_000, Denied: 1000, Responses: 99_000, Errors: 5000, StoreOperations: 200_000, Outcomes: map[string]int64{" paid": 3000}},
		map[time.Duration]int{10 * time.Millisecond: 950, time.Second: 50})
	for name, c := range map[string]struct {
		next fleet.Row
		want string
	}{
		"a quiet hour is no win": {
			row("", fleet.Counts{Requests: 10_000, Denied: 100, Responses: 9900, Errors: 500, StoreOperations: 20_000, Outcomes: map[string]int64{" paid": 300}}, map[time.Duration]int{10 * time.Millisecond: 475, time.Second: 25}),
			"false false\ndenials 10 10 no_clear_change\nfalse_denials 0 0 no_clear_change\nupstream_answers 990 990 no_clear_change\nupstream_5xx 50 50 no_clear_change\n" +
				"upstream_p99 961.54 961.54 no_clear_change\noverloads 0 0 no_clear_change\nstore_operations 2000 2000 no_clear_change\noutcome paid 30 30 no_clear_change",
		},
		"a limit that helps, at a price": {
			row("", fleet.Counts{Requests: 10_000, Denied: 2000, Wrong: 20, Responses: 8000, Errors: 10, Overloads: 1, StoreOperations: 30_000}, map[time.Duration]int{10 * time.Millisecond: 1000}),
			"false false\ndenials 10 200 higher\nfalse_denials 0 2 higher\nupstream_answers 990 800 lower\nupstream_5xx 50 1 lower\n" +
				"upstream_p99 961.54 10.62 lower\noverloads 0 0.1 no_clear_change\nstore_operations 2000 3000 higher\noutcome paid 30 0 lower",
		},
		"too little, and nothing from upstream": {
			row("", fleet.Counts{Requests: 999, Denied: 500}, nil),
			"true true\ndenials 10 500.501 too_little_data\nfalse_denials 0 0 too_little_data\nupstream_answers 990 - no_data\nupstream_5xx 50 - no_data\n" +
				"upstream_p99 961.54 - no_data\noverloads 0 0 too_little_data\nstore_operations 2000 0 too_little_data\noutcome paid 30 - no_data",
		},
	} {
		if got := words(Compare(BeforeAndAfter, side(busy), side(c.next)).All); got != c.want {
			t.Errorf("%s:\n%s", name, got)
		}
	}
}

func TestChanceIsSeldomTakenForAChange(t *testing.T) {
	random, claims := rand.New(rand.NewPCG(3, 4)), 0
	events := func(total int64, rate float64) (n int64) {
		for at := random.ExpFloat64(); at < float64(total)*rate; at += random.ExpFloat64() {
			n++
		}
		return n
	}
	for i := range 4000 {
		rate, large := []float64{0.0001, 0.001, 0.01}[i%3], []int64{1000, 100_000}[i%2]
		if gTest(events(large, rate), large, events(1000, rate), 1000) != NoClearChange {
			claims++
		}
	}
	if claims > 12 {
		t.Errorf("%d of 4000 were", claims)
	}
}

func TestPartsAddUpAndStayText(t *testing.T) {
	rows := []fleet.Row{row("=1+1", fleet.Counts{Requests: 9, Denied: 9, Outcomes: map[string]int64{"@x": 1}}, nil), row("a\nb", fleet.Counts{Requests: 50}, nil)}
	for i := range 100 {
		rows = append(rows, row(fmt.Sprint(i), fleet.Counts{Requests: 10}, nil))
	}
	c := Compare(CanaryAndRest, side(), side(rows...))
	tenants := c.By["tenant"]
	if got := fmt.Sprint(len(tenants), len(c.By["route"]), tenants[0].Name, tenants[listed].Name, tenants[listed].NewRequests); got != "21 0=1+1(others)820" {
		t.Error(got)
	}
	var text strings.Builder
	if err := (&Report{Comparisons: []Comparison{c}}).WriteCSV(&text); err != nil {
		t.Fatal(err)
	}
	records, err := csv.NewReader(strings.NewReader(text.String())).ReadAll()
	cells := slices.Concat(records...)
	if err != nil || !slices.Contains(cells, "'=1+1") || !slices.Contains(cells, "'@x") || !slices.Contains(cells, "a\nb") || slices.Contains(cells, "=1+1") {
		t.Error(err, text.String())
	}
}
