package cli

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/control/impact"
	"github.com/weirhq/weir/internal/limit/policy"
)

func (a *app) reportCommand() *cobra.Command {
	window := control.DefaultWindow
	format := "table"
	by := ""
	cmd := &cobra.Command{
		Use:   "report [VERSION]",
		Short: "Show how a policy version changed denials, errors and latency",
		Args:  cobra.MaximumNArgs(1),
		Long: "Show how a policy version changed denials, errors and latency. Counts are per 1000 requests.\n" +
			"The report compares the time after the version with the time before, " +
			"and its canary with other traffic.\n" +
			"VERSION defaults to the version in canary, or else to the enforced version.",
		Example: "  weir report\n" +
			"  weir report 7 --window 24h --by tenant\n" +
			"  weir report 7 --format csv > version-7.csv",
	}
	f := cmd.Flags()
	f.Var(spanFlag{&window}, "window", "how much time to compare before and after the version was enforced")
	f.Var(oneOf(&by, impact.Dimensions()...), "by",
		"break the report down by this label; JSON and CSV always have all three")
	f.Var(oneOf(&format, "table", "csv"), "format", "the output format")
	return a.withAdmin(cmd, func(s *invocation) (err error) {
		var version int64
		if len(s.args) > 0 {
			version, err = parseNumber("a version", s.args[0])
			if err != nil {
				return err
			}
		}
		r, err := get[impact.Report](s, fmt.Sprintf("/v1/report?version=%d&window=%ds", version, window/time.Second))
		if err == nil && format == "csv" && !s.json {
			s.warn(r.Notes)
			return r.WriteCSV(s.out)
		}
		return s.show(r, err, func() {
			for _, c := range r.Comparisons {
				s.printEvidence(c, by)
			}
			for _, note := range r.Notes {
				s.say("Note: %s.", note)
			}
		})
	})
}

// printEvidence prints one comparison from a version's report. Unless by is empty, it breaks the
// comparison down by that label: tenant, route or region.
func (s *invocation) printEvidence(c impact.Comparison, by string) {
	names := [2]string{"before", "after"}
	if c.Kind == impact.CanaryAndRest {
		names = [2]string{"rest", "canary"}
	}
	s.say("Version %d: %s against %s", c.New.Version, names[1], names[0])
	for i, side := range []impact.Side{c.Old, c.New} {
		s.say("  %s: version %d, %s to %s", names[i], side.Version, formatTime(side.From), formatTime(side.To))
	}
	if c.Kind == impact.CanaryAndRest {
		s.say("  These are different callers, so a difference may be theirs and not the version's.")
	}
	s.printSection("All", c.All, names)
	if by != "" {
		for _, section := range c.By[by] {
			s.printSection(by+" "+sectionName(section), section, names)
		}
		if len(c.By[by]) == 0 {
			s.say("\nNo request had a %s.", by)
		}
	} else {
		s.printStandouts(c)
	}
	s.say("")
}

func sectionName(section impact.Section) string {
	if section.Name == "" || section.Name == fleet.Others {
		return cmp.Or(section.Name, "(none)")
	}
	return policy.Printable(section.Name)
}

func measureName(m impact.Measure) string {
	if m.Outcome != "" {
		return "outcome " + policy.Printable(m.Outcome)
	}
	return strings.ReplaceAll(m.Name, "_", " ")
}

func measureCells(m impact.Measure) []any {
	figure := func(n *float64) string {
		switch {
		case n == nil:
			return "-"
		case m.Unit == "ms":
			return fmt.Sprintf("%.4g ms", *n)
		case *n > 0 && *n < 0.1:
			return fmt.Sprintf("%.3f", *n)
		}
		return fmt.Sprintf("%.1f", *n)
	}
	return []any{measureName(m), figure(m.Old), figure(m.New), strings.ReplaceAll(string(m.Verdict), "_", " ")}
}

func (s *invocation) printSection(title string, section impact.Section, names [2]string) {
	s.say("\n%s: %d requests (%s), %d (%s)", title, section.OldRequests, names[0], section.NewRequests, names[1])
	rows := rowsOf(section.Measures, measureCells)
	s.table("", strings.ToUpper("for each 1000 requests\t"+names[0]+"\t"+names[1]+"\tverdict"), rows)
	if section.TooLittleData {
		s.say("Too little data: a verdict needs %d requests on each side.", impact.LeastRequests)
	}
	if section.NoUpstreamData {
		s.say(
			"No data from upstream, on one side or both: " +
				"that takes the gateway, or a status and latency_ms at /v1/finish.",
		)
	}
}

// printStandouts lists the tenants, routes and regions with a clear change, since good totals can
// hide one tenant who suffers.
func (s *invocation) printStandouts(c impact.Comparison) {
	var rows [][]any
	for _, by := range impact.Dimensions() {
		for _, section := range c.By[by] {
			for _, m := range section.Measures {
				if len(c.By[by]) > 1 && m.Name != "upstream_answers" &&
					(m.Verdict == impact.Higher || m.Verdict == impact.Lower) {
					rows = append(rows, append([]any{by + " " + sectionName(section)}, measureCells(m)...))
				}
			}
		}
	}
	if rows != nil {
		s.say("\nClear changes in its parts (--by tenant, route or region shows all):")
		s.table("", "PART\tMEASURE\tFROM\tTO\tVERDICT", rows)
	}
}
