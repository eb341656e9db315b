package cli

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
)

func describeReview(r *control.Review) string {
	if r == nil {
		return "-"
	}
	if r.Bypass {
		return r.Verdict + " by " + r.By + " (bypass)"
	}
	return r.Verdict + " by " + r.By
}

func (a *app) historyCommand() *cobra.Command {
	var limit, before int
	cmd := &cobra.Command{
		Use:     "history",
		Short:   "List the versions, newest first",
		Example: "  weir policy history --max 5",
		Args:    cobra.NoArgs,
	}
	cmd.Flags().IntVar(&limit, "max", 100, "the most versions to list, up to 1000")
	cmd.Flags().IntVar(&before, "before", 0, "list only versions older than this `version`")
	return a.withAdmin(cmd, func(s *invocation) error {
		path := fmt.Sprintf("%s?limit=%d&before=%d", versionsPath, limit, before)
		history, err := get[map[string][]control.Version](s, path)
		return s.show(history, err, func() {
			rows := rowsOf(history["versions"], func(v control.Version) []any {
				return []any{v.Number, v.State, v.CreatedAt, v.Author, describeReview(v.Review), v.Reason}
			})
			s.table("no versions", "VERSION\tSTATE\tCREATED\tAUTHOR\tREVIEW\tREASON", rows)
		})
	})
}

func (a *app) showCommand() *cobra.Command {
	return a.withAdmin(&cobra.Command{
		Use:   "show [VERSION]",
		Short: "Print the policy file of a version, by default the enforced version",
		Args:  cobra.MaximumNArgs(1),
		Long: "Print the policy file of a version, by default the enforced version.\n" +
			"Its author and reason are printed to standard error.",
		Example: "  weir policy show > weir.yaml\n  weir policy show 7 --json",
	}, func(s *invocation) error {
		path := "/v1/policy"
		if len(s.args) > 0 {
			number, err := parseNumber("a version", s.args[0])
			if err != nil {
				return err
			}
			path = fmt.Sprint(versionsPath, "/", number)
		}
		v, err := get[control.Version](s, path)
		return s.show(v, err, func() {
			fmt.Fprintf(s.errs, "# version %d, %s\n# by %s at %s, owned by %s\n# reason: %s\n",
				v.Number, v.State, v.Author, formatTime(v.CreatedAt), oneLine(v.Owner), oneLine(v.Reason))
			if v.Review != nil {
				fmt.Fprintf(s.errs, "# %s at %s\n", describeReview(v.Review), formatTime(v.Review.At))
			}
			for _, name := range v.Acknowledged {
				fmt.Fprintf(s.errs, "# acknowledged: budget %s starts afresh\n", policy.Printable(name))
			}
			if !v.EffectiveAt.IsZero() {
				fmt.Fprintf(s.errs, "# takes effect no sooner than %s\n", formatTime(v.EffectiveAt))
			}
			v.Document = cmp.Or(v.Document, &policy.Document{})
			fmt.Fprint(s.out, v.ForEditing())
		})
	})
}

func (a *app) diffCommand() *cobra.Command {
	return a.withAdmin(&cobra.Command{
		Use:   "diff [[FROM] VERSION|FILE]",
		Short: "Show what a version or a file changes, limit by limit",
		Args:  cobra.MaximumNArgs(2),
		Long: "Show what a version or a file changes, limit by limit.\n" +
			"VERSION defaults to the version being rolled out, or else to the latest version.\n" +
			"FROM defaults to the enforced version. If VERSION is not newer than that, FROM defaults to its base.",
		Example: "  weir policy diff weir.yaml\n  weir policy diff 7\n  weir policy diff 3 7",
	}, func(s *invocation) (err error) {
		var c control.DiffRequest
		if len(s.args) == 2 {
			c.From, err = parseNumber("a version", s.args[0])
			if err != nil {
				return err
			}
		}
		last := ""
		if len(s.args) > 0 {
			last = s.args[len(s.args)-1]
			c.To, err = parseNumber("a version", last)
			if err != nil {
				c.Document, err = policy.ReadDocument(last)
			}
			if err == nil && c.To == 0 && c.Source == "" {
				// The API would take an empty file for no file at all, so report its mistake here.
				_, err = c.Compile(policy.Extras{})
			}
		}
		var d control.Diff
		if err == nil {
			d, err = post[control.Diff](s, "/v1/policy/diff", c)
		}
		return s.show(d, s.reportPolicyErrors(last, err), func() {
			if d.To != 0 {
				last = fmt.Sprint("version ", d.To)
			}
			fmt.Fprintf(s.errs, "from version %d to %s\n", d.From, last)
			s.printChanges("", d.Changes)
		})
	})
}

// policyStatusCommand returns `weir policy status`.
func (a *app) policyStatusCommand() *cobra.Command {
	return a.withAdmin(&cobra.Command{
		Use:     "status",
		Short:   "Show the current rollout, its results in shadow, and the version that each node runs",
		Example: "  weir policy status",
		Args:    cobra.NoArgs,
	}, func(s *invocation) error {
		status, err := get[control.FleetStatus](s, "/v1/policy/status")
		return s.show(status, err, func() {
			s.printFleet(status)
			s.printStoreProblems()
		})
	})
}

func (s *invocation) printFleet(status control.FleetStatus) {
	s.say("enforced: version %d", status.Version)
	if status.File != "" {
		s.say("source of truth: %s", oneLine(status.File))
	}
	if r := status.Rollout; r != nil {
		s.say("rollout: version %d, %s", r.Version, describeRollout(r))
	}
	if b := status.Burned; b != nil {
		s.say("rolled back by itself: version %d, at %s: %s", b.Version, formatTime(b.At), b.Reason)
	}
	if g := status.Guard; g != nil {
		s.say("error budget: %d extra denials in %d requests, of %d allowed; in the last 10 minutes %d, of %d",
			g.Whole.Extra, g.Whole.Requests, g.Whole.Allowed, g.Recent.Extra, g.Recent.Allowed)
	}
	for _, v := range status.Open {
		s.say("open: version %d, %s, by %s: %s", v.Number, v.State, v.Author, oneLine(v.Reason))
	}
	if status.Shadow != nil {
		s.printComparison(status.Shadow)
	}
	s.say("")
	rows := rowsOf(status.Nodes, func(n control.NodeStatus) []any {
		return []any{strings.TrimSpace(n.Name + " " + n.Region), n.State, describeRunning(n.Status), n.SeenAt}
	})
	s.table("no node has reported", "NODE\tSTATE\tRUNS\tREPORTED", rows)
	for _, n := range status.Nodes {
		if n.Refusal != "" {
			s.say("%s: %s", oneLine(n.Name), oneLine(n.Refusal))
		}
	}
}

// printStoreProblems prints which nodes have reported a store outage or an overload. The table of
// nodes does not show that, since such a node still counts as current.
func (s *invocation) printStoreProblems() {
	list, err := get[map[string][]control.NodeDetail](s, "/v1/nodes")
	if err != nil {
		s.warn([]string{"the state of the nodes' stores is not known: " + err.Error()})
	}
	for _, n := range list["nodes"] {
		if n.Detail == nil {
			continue
		}
		if n.Detail.StoreError != "" {
			s.say("%s: its store is down: %s", oneLine(n.Name), oneLine(n.Detail.StoreError))
		}
		if n.Detail.Overload != "" {
			s.say("%s: %s", oneLine(n.Name), oneLine(n.Detail.Overload))
		}
	}
}

func describeRollout(r *fleet.Rollout) string {
	switch r.Stage {
	case fleet.Scheduled:
		return "to be enforced at " + formatTime(r.At)
	case fleet.Canary:
		words := fmt.Sprintf("in canary since %s, for %v%% by %s", formatTime(r.Since), r.Percent, r.By)
		if r.Include != nil {
			words += ", and " + strings.Join(r.Include, ", ")
		}
		if r.Budget != nil {
			words += fmt.Sprintf(", with an error budget of %v%%", *r.Budget)
		}
		return oneLine(words)
	}
	return fmt.Sprintf("in %s since %s", r.Stage, formatTime(r.Since))
}

// describeRunning names the enforced version and any candidate that a node runs.
func describeRunning(s fleet.Status) string {
	if s.Candidate == 0 {
		return fmt.Sprint("version ", s.Version)
	}
	return fmt.Sprintf("version %d, and %d (%s)", s.Version, s.Candidate, s.Stage)
}

// printComparison prints how the version in shadow differs from the enforced version, by limit and
// key.
func (s *invocation) printComparison(c *decision.Comparison) {
	const listed = 10
	s.say("\nin shadow, of %d requests: %d newly denied, %d newly admitted", c.Compared, c.NewlyDenied, c.NewlyAdmitted)
	if c.Skipped > 0 {
		s.say("%d more were not compared, since the store was failing or behind", c.Skipped)
	}
	var rows [][]any
	for _, l := range c.Limits {
		rows = append(rows, []any{l.Limit, "", l.NewlyDenied, l.NewlyAdmitted})
		shown := 0
		for _, key := range c.Keys {
			if key.Limit == l.Limit && shown < listed {
				rows = append(rows, []any{"", key.Key, key.NewlyDenied, key.NewlyAdmitted})
				shown++
			}
		}
	}
	if rows != nil {
		s.table("", "LIMIT\tKEY\tNEWLY DENIED\tNEWLY ADMITTED", rows)
	}
}
