package replay

import (
	"fmt"
	"io"
	"text/tabwriter"
	"time"

	"golang.org/x/text/language"
	"golang.org/x/text/message"

	"github.com/weirhq/weir/internal/limit/policy"
)

// Report is the result of a replay: how many requests the policy would have denied, and whose.
type Report struct {
	// Requests is Allowed plus Denied. It does not include skipped lines.
	Requests int64 `json:"requests"`
	Allowed  int64 `json:"allowed"`
	Denied   int64 `json:"denied"`
	// Delayed counts the allowed requests that a leaky bucket would have made wait.
	Delayed int64 `json:"delayed"`
	// Skipped is Late plus Unreadable.
	Skipped    int64         `json:"skipped"`
	Late       int64         `json:"late"`
	Unreadable int64         `json:"unreadable"`
	From       time.Time     `json:"from,omitzero"`
	To         time.Time     `json:"to,omitzero"`
	Limits     []LimitReport `json:"limits"`
	// SkippedLines lists the first few skipped lines of each kind.
	SkippedLines []Skip   `json:"skipped_lines"`
	Warnings     []string `json:"warnings"`
	// Against is nil unless Options.Against was set.
	Against *Comparison `json:"against,omitempty"`

	timeline timeline
}

// LimitReport holds the counts for one limit. Denied counts every request that the limit refused,
// or in shadow would have refused, whatever the other limits decided.
type LimitReport struct {
	Name     string      `json:"name"`
	Shadow   bool        `json:"shadow"`
	Requests int64       `json:"requests"`
	Denied   int64       `json:"denied"`
	TopKeys  []KeyReport `json:"top_keys"`
	// TopKeysExact is false if so many keys were denied that their counts may be too low.
	TopKeysExact bool `json:"top_keys_exact"`
}

// KeyReport counts the denials for one key of a limit.
type KeyReport struct {
	Key    string `json:"key"`
	Denied int64  `json:"denied"`
}

// SkipKind is the reason that a line was skipped.
type SkipKind string

// A Late line is too far out of order to be sorted. An Unreadable line is not a valid request.
const (
	Late       SkipKind = "late"
	Unreadable SkipKind = "unreadable"
)

// Skip describes a line that was skipped and not decided.
type Skip struct {
	File   string   `json:"file"`
	Line   int      `json:"line"`
	Kind   SkipKind `json:"kind"`
	Reason string   `json:"reason"`
}

// Print writes the report as plain text, with tables.
func (r *Report) Print(out io.Writer) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	numbers := message.NewPrinter(language.English)
	line := func(format string, args ...any) { fmt.Fprintln(w, numbers.Sprintf(format, args...)) }
	if r.Requests == 0 {
		line("No requests.")
	} else {
		line("%d requests from %s to %s", r.Requests, r.From.Format(time.RFC3339), r.To.Format(time.RFC3339))
		line("%d allowed, %d denied (%s)", r.Allowed, r.Denied, formatShare(r.Denied, r.Requests))
		if r.Delayed > 0 {
			line("%d of those allowed would have waited for their turn", r.Delayed)
		}
		r.printLimits(line)
		if r.Against != nil {
			r.Against.print(line, r.Requests)
		}
	}
	r.printSkips(line)
	for _, warning := range r.Warnings {
		line("\nWarning: %s.", warning)
	}
	return w.Flush()
}

func (r *Report) printLimits(line func(string, ...any)) {
	line("\nLimit\tRequests\tDenied\tShare")
	for _, l := range r.Limits {
		line("%s\t%d\t%d\t%s", l.title(), l.Requests, l.Denied, formatShare(l.Denied, l.Requests))
	}
	for _, l := range r.Limits {
		if len(l.TopKeys) == 0 {
			continue
		}
		if l.TopKeysExact {
			line("\nDenied most by %s:", l.title())
		} else {
			line("\nDenied most by %s (at least; too many keys to count them all):", l.title())
		}
		for _, key := range l.TopKeys {
			line("  %d\t%.200s", key.Denied, key.Key)
		}
	}
}

func (r *Report) printSkips(line func(string, ...any)) {
	const shown = 10
	if r.Skipped == 0 {
		return
	}
	line("\nSkipped lines: %d (%d late, %d unreadable)", r.Skipped, r.Late, r.Unreadable)
	listed := map[SkipKind]int{}
	left := r.Skipped
	for _, s := range r.SkippedLines {
		listed[s.Kind]++
		if listed[s.Kind] <= shown {
			line("  %s: %s", fmt.Sprintf("%s: line %d", policy.Printable(s.File), s.Line), s.Reason)
			left--
		}
	}
	if left > 0 {
		line("  and %d more", left)
	}
}

func (l *LimitReport) title() string {
	if l.Shadow {
		return l.Name + " (shadow)"
	}
	return l.Name
}

// formatShare returns part as a percentage of whole. It never shows a nonzero part as 0.0%.
func formatShare(part, whole int64) string {
	if part > 0 && part*1000 < whole {
		return "<0.1%"
	}
	return fmt.Sprintf("%.1f%%", 100*float64(part)/float64(max(whole, 1)))
}
