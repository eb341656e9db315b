package drill

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Verdict is the grade of a drill, a scenario or a limit. A greater value is worse.
type Verdict uint8

// Warn means that the policy's own choices caused harm. Fail means that Weir broke a guarantee.
const (
	Pass Verdict = iota
	Warn
	Fail
)

// String returns "pass", "warn" or "fail".
func (v Verdict) String() string { return [...]string{"pass", "warn", "fail"}[v] }

// MarshalText implements encoding.TextMarshaler.
func (v Verdict) MarshalText() ([]byte, error) { return []byte(v.String()), nil }

// Report is the result of a whole drill.
type Report struct {
	Verdict   Verdict    `json:"verdict"`
	Nodes     int        `json:"nodes"`
	Scenarios []Scenario `json:"scenarios"`
	Skipped   []Skipped  `json:"skipped"`
}

// Skipped names a limit that was not drilled, and gives the reason.
type Skipped struct {
	Limit  string `json:"limit"`
	Reason string `json:"reason"`
}

// Scenario is the result of one scenario. Its Verdict is the worst verdict of its limits.
type Scenario struct {
	Name    string   `json:"name"`
	Verdict Verdict  `json:"verdict"`
	Limits  []Result `json:"limits"`
}

// Result is the result for one limit in one scenario. Its counts are numbers of requests, each of
// which had the given Cost in Unit.
type Result struct {
	Limit    string         `json:"limit"`
	Verdict  Verdict        `json:"verdict"`
	Cost     amount.Decimal `json:"cost"`
	Unit     string         `json:"unit"`
	Requests int            `json:"requests"`
	Admitted int            `json:"admitted"`
	Degraded int            `json:"degraded"`
	// OverAdmitted counts the admitted requests that the reference limiter denies.
	OverAdmitted int `json:"over_admitted"`
	// Bound is the most that OverAdmitted may be. It is nil if limits that fail open leave no
	// bound.
	Bound *int `json:"over_admission_bound"`
	// FalseDenials counts the requests that were denied although the limits had room.
	FalseDenials int      `json:"false_denials"`
	P50          float64  `json:"latency_p50_ms"`
	P99          float64  `json:"latency_p99_ms"`
	Findings     []string `json:"findings"`
	// Mistaken and Rollback are set only in the rollback scenario. Mistaken counts the requests
	// that the bad version decided, and Rollback is how many milliseconds the rollback took.
	Mistaken int     `json:"denied_by_mistake,omitempty"`
	Rollback float64 `json:"rollback_ms,omitempty"`
}

// Print writes the scenario's results as a table, followed by its findings.
func (s Scenario) Print(out io.Writer) {
	fmt.Fprintf(out, "%s: %s\n", strings.ReplaceAll(s.Name, "_", " "), s.Verdict)
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "  LIMIT\tCOST\tSENT\tADMITTED\tOVER (BOUND)\tFALSE DENIALS\tP50\tP99\tVERDICT")
	for _, r := range s.Limits {
		bound := "none"
		if r.Bound != nil {
			bound = strconv.Itoa(*r.Bound)
		}
		fmt.Fprintf(
			w,
			"  %s\t%s\t%d\t%d\t%d (%s)\t%d\t%.1f ms\t%.1f ms\t%s\n",
			policy.Printable(r.Limit),
			r.Cost,
			r.Requests,
			r.Admitted,
			r.OverAdmitted,
			bound,
			r.FalseDenials,
			r.P50,
			r.P99,
			r.Verdict,
		)
	}
	_ = w.Flush() // If the output fails, the exit code still gives the verdict.
	if took := s.Limits[0].Rollback; took > 0 {
		fmt.Fprintf(out, "  a version that denies everything was off every node %.0f ms after the rollback\n", took)
	}
	for _, r := range s.Limits {
		for _, finding := range r.Findings {
			fmt.Fprintf(out, "  %s: %s\n", policy.Printable(r.Limit), finding)
		}
	}
	fmt.Fprintln(out)
}

// PrintSummary writes the skipped limits and the overall verdict. Call it after printing the
// scenarios.
func (r Report) PrintSummary(out io.Writer) {
	const listed = 10
	for _, s := range r.Skipped[:min(len(r.Skipped), listed)] {
		fmt.Fprintf(out, "not drilled: %s: %s\n", policy.Printable(s.Limit), s.Reason)
	}
	if len(r.Skipped) > listed {
		fmt.Fprintf(out, "not drilled: %d more, which --json lists\n", len(r.Skipped)-listed)
	}
	fmt.Fprintf(out, "verdict: %s\n", r.Verdict)
}
