package cli

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
)

func reviewWords(r *control.Review) string {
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
	cmd.Flags().IntVar(&limit, "max", 100, "how many, up to 1000")
	cmd.Flags().IntVar(&before, "before", 0, "start below this `version`")
	return a.withAdmin(cmd, func(s *invocation) error {
		history, err := get[map[string][]control.Version](
			s,
			fmt.Sprintf("%s?limit=%d&before=%d", versionsPath, limit, before),
		)
		return s.show(history, err, func() {
			s.table(
				"no versions",
				"VERSION\tSTATE\tCREATED\tAUTHOR\tREVIEW\tREASON",
				rowsOf(history["versions"], func(v control.Version) []any {
					return []any{v.Number, v.State, v.CreatedAt, v.Author, reviewWords(v.Review), v.Reason}
				}),
			)
		})
	})
}

func (a *app) showCommand() *cobra.Command {
	return a.withAdmin(&cobra.Command{
		Use:     "show [VERSION]",
		Short:   "Print a version's file, by default the enforced one's",
		Args:    cobra.MaximumNArgs(1),
		Long:    "Print a version's file, by default the enforced one's. Who made it, and why, goes to standard error.",
		Example: "  weir policy show > weir.yaml\n  weir policy show 7 --json",
	}, func(s *invocation) error {
		path := "/v1/policy"
		if len(s.args) > 0 {
			number, err := parseNumber("a version", s.args[0])
			path = fmt.Sprint(versionsPath, "/", number)
			if err != nil {
				return err
			}
		}
		v, err := get[control.Version](s, path)
		return s.show(v, err, func() {
			fmt.Fprintf(
				s.errs,
				"# version %d, %s\n# by %s at %s, owned by %s\n# reason: %s\n",
				v.Number,
				v.State,
				v.Author,
				instant(v.CreatedAt),
				oneLine(v.Owner),
				oneLine(v.Reason),
			)
			if v.Review != nil {
				fmt.Fprintf(s.errs, "# %s at %s\n", reviewWords(v.Review), instant(v.Review.At))
			}
			for _, name := range v.Acknowledged {
				fmt.Fprintf(s.errs, "# acknowledged: budget %s starts afresh\n", policy.Printable(name))
			}
			if !v.EffectiveAt.IsZero() {
				fmt.Fprintf(s.errs, "# takes effect no sooner than %s\n", instant(v.EffectiveAt))
			}
			v.Document = cmp.Or(v.Document, &policy.Document{})
			fmt.Fprint(s.out, v.ForEditing())
		})
	})
}

func (a *app) diffCommand() *cobra.Command {
	return a.withAdmin(&cobra.Command{
		Use:   "diff [[FROM] VERSION|FILE]",
		Short: "Say what a version or a file changes, limit by limit",
		Args:  cobra.MaximumNArgs(2),
		Long: "Say what a version or a file changes, limit by limit. With no argument it takes the version in rollout, or the latest.\n" +
			"FROM is by default the enforced version, or for that one and older ones, the version that each was based on.",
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
				_, err = c.Compile(policy.Extras{})
			}
		}
		var d control.Diff
		if err == nil {
			d, err = post[control.Diff](s, "/v1/policy/diff", c)
		}
		return s.show(d, s.locate(last, err), func() {
			if d.To != 0 {
				last = fmt.Sprint("version ", d.To)
			}
			fmt.Fprintf(s.errs, "from version %d to %s\n", d.From, last)
			s.printChanges("", d.Changes)
		})
	})
}

func (a *app) fleetCommand() *cobra.Command {
	return a.withAdmin(&cobra.Command{
		Use:     "status",
		Short:   "Show the rollout, a shadow's counts, and what each node runs",
		Example: "  weir policy status",
		Args:    cobra.NoArgs,
	}, func(s *invocation) error {
		status, err := get[control.FleetStatus](s, "/v1/policy/status")
		return s.show(status, err, func() { s.printFleet(status); s.printTroubles() })
	})
}

func (s *invocation) printFleet(status control.FleetStatus) {
	s.say("enforced: version %d", status.Version)
	if status.File != "" {
		s.say("source of truth: %s", oneLine(status.File))
	}
	if r := status.Rollout; r != nil {
		s.say("rollout: version %d, %s", r.Version, rolloutWords(r))
	}
	if b := status.Burned; b != nil {
		s.say("rolled back by itself: version %d, at %s: %s", b.Version, instant(b.At), b.Reason)
	}
	if g := status.Guard; g != nil {
		s.say(
			"error budget: %d extra denials in %d requests, of %d allowed; in the last 10 minutes %d, of %d",
			g.Whole.Extra,
			g.Whole.Requests,
			g.Whole.Allowed,
			g.Recent.Extra,
			g.Recent.Allowed,
		)
	}
	for _, v := range status.Open {
		s.say("open: version %d, %s, by %s: %s", v.Number, v.State, v.Author, oneLine(v.Reason))
	}
	if status.Shadow != nil {
		s.printComparison(status.Shadow)
	}
	s.say("")
	s.table(
		"no node has reported",
		"NODE\tSTATE\tRUNS\tREPORTED",
		rowsOf(status.Nodes, func(n control.NodeStatus) []any {
			return []any{strings.TrimSpace(n.Name + " " + n.Region), n.State, running(n.Status), n.SeenAt}
		}),
	)
	for _, n := range status.Nodes {
		if n.Refusal != "" {
			s.say("%s: %s", oneLine(n.Name), oneLine(n.Refusal))
		}
	}
}

// printTroubles adds what the nodes last said of their stores, since a node whose store is down is still current.
func (s *invocation) printTroubles() {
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

func rolloutWords(r *fleet.Rollout) string {
	switch r.Stage {
	case fleet.Scheduled:
		return "to be enforced at " + instant(r.At)
	case fleet.Canary:
		words := fmt.Sprintf("in canary since %s, for %v%% by %s", instant(r.Since), r.Percent, r.By)
		if r.Include != nil {
			words += ", and " + strings.Join(r.Include, ", ")
		}
		if r.Budget != nil {
			words += fmt.Sprintf(", with an error budget of %v%%", *r.Budget)
		}
		return oneLine(words)
	}
	return fmt.Sprintf("in %s since %s", r.Stage, instant(r.Since))
}

func running(s fleet.Status) string {
	if s.Candidate == 0 {
		return fmt.Sprint("version ", s.Version)
	}
	return fmt.Sprintf("version %d, and %d (%s)", s.Version, s.Candidate, s.Stage)
}

func (s *invocation) printComparison(c *engine.Comparison) {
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
				shown = shown + 1
			}
		}
	}
	if rows != nil {
		s.table("", "LIMIT\tKEY\tNEWLY DENIED\tNEWLY ADMITTED", rows)
	}
}
