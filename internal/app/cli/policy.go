package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/limit/policy"
)

const versionsPath = "/v1/policy/versions"

func (a *app) policyCommand() *cobra.Command {
	return group(
		"policy",
		"Change the policy: propose, approve, roll out and roll back",
		"  weir policy apply weir.yaml --reason 'lower chat-user'\n  weir policy rollback",
		a.proposeCommand(
			"propose",
			versionsPath,
			"Store a new version, which denies no one until it is approved and promoted",
		),
		a.proposeCommand("apply", "/v1/policy/apply", "As an admin, propose, self-approve and enforce in one step"),
		a.reviewCommand(
			"approve",
			"Let a version go to a canary and be enforced",
		),
		a.reviewCommand("reject", "Turn a version down for good"),
		a.promoteCommand(),
		a.rollbackCommand(),
		a.historyCommand(),
		a.showCommand(),
		a.diffCommand(),
		a.fleetCommand(),
	)
}

func (a *app) proposeCommand(name, path, short string) *cobra.Command {
	var proposal control.Proposal
	cmd := &cobra.Command{
		Use:     name + " FILE --reason REASON",
		Short:   short,
		Args:    exactly("a policy file"),
		Long:    short + ".\nA file that is already enforced, or a repeat of an open proposal, stores nothing and succeeds.",
		Example: "  weir policy " + name + " weir.yaml --reason 'lower chat-user'",
	}
	f := cmd.Flags()
	f.StringVar(&proposal.Reason, "reason", "", "`why`, for the history and the audit log")
	f.StringVar(&proposal.Owner, "owner", "", "`who` answers for the version (default: the policy's owner, else you)")
	f.Var(timeFlag{&proposal.EffectiveAt, 1}, "at", "take effect no sooner than this time, or this long from now")
	f.Int64Var(&proposal.Base, "base", 0, "refuse unless this `version`, which you edited, is still the enforced one")
	addAcknowledgeFlag(cmd, &proposal.Acknowledge)
	required(cmd, "reason")
	return a.withAdmin(cmd, func(s *invocation) (err error) {
		var v control.Version
		proposal.Document, err = policy.ReadDocument(s.args[0])
		if err == nil {
			v, err = post[control.Version](s, path, proposal)
		}
		return s.showVersion(v, s.locate(s.args[0], err), true)
	})
}

func addAcknowledgeFlag(cmd *cobra.Command, names *[]string) {
	cmd.Flags().StringArrayVar(
		names,
		"acknowledge",
		nil,
		"let the budget of this `name` start afresh, forgetting what callers have used; repeat it for several",
	)
}

// locate prints a policy's faults as `weir validate` does.
func (s *invocation) locate(file string, err error) error {
	problems, _ := errors.AsType[yamlfile.Problems](err)
	if refusal, ok := errors.AsType[httperr.Problem](err); ok {
		problems = refusal.Errors
	}
	if problems == nil {
		return err
	}
	printErrors(s.errs, file, problems)
	if s.json {
		_ = printJSON(s.out, map[string]any{"error": problems.Error(), "errors": problems}) // it is on stderr too
	}
	return errReported
}

func (s *invocation) showVersion(v control.Version, err error, withChanges bool) error {
	s.warn(v.Warnings)
	return s.show(v, err, func() {
		state := strings.ReplaceAll(v.State, "_", " ")
		if v.Rollout != nil && v.Review != nil {
			state = "approved, and " + rolloutWords(v.Rollout)
		} else if v.Rollout != nil {
			state = rolloutWords(v.Rollout)
		}
		if v.Unchanged {
			s.say("version %d is already %s", v.Number, state)
			return
		}
		s.say("version %d is %s", v.Number, state)
		if withChanges {
			s.printChanges("  ", v.Changes)
			s.printAcknowledged(v)
		}
		switch v.State {
		case "proposed":
			s.say(
				"Next: someone else runs `weir policy approve %d`. Meanwhile `weir policy promote %[1]d --to shadow` tries it.",
				v.Number,
			)
		case "approved":
			s.say("Next: `weir policy promote %d --to shadow`, `--to canary` or `--to enforce`.", v.Number)
		case string(fleet.Shadow), string(fleet.Canary):
			s.say("`weir policy status` shows how it goes, and `weir policy rollback` ends it.")
			if v.State == string(fleet.Canary) && v.Rollout.Budget == nil {
				s.say("It has no --error-budget, so nothing else will.")
			}
		}
	})
}

func (s *invocation) printAcknowledged(v control.Version) {
	for _, name := range v.Acknowledged {
		s.say("It is acknowledged that budget %s starts afresh.", policy.Printable(name))
	}
	for _, a := range v.Unacknowledged {
		s.say("Promoting it needs an --acknowledge: %s.", oneLine(a.String()))
	}
}

func (s *invocation) printChanges(indent string, changes []policy.Change) {
	for _, c := range changes {
		s.say("%s%s", indent, oneLine(c.String()))
	}
	if len(changes) == 0 {
		s.say("%sno limit or setting changes", indent)
	}
}

func addVerdictFlags(cmd *cobra.Command, v *control.Verdict) {
	cmd.Flags().StringVar(&v.Reason, "reason", "", "`why`, for the audit log")
	cmd.Flags().BoolVar(
		&v.SelfApprove,
		"self-approve",
		false,
		"as an admin, review your own, with a --reason; an approval is audited as a bypass",
	)
}

func (s *invocation) actOnVersion(action string, question any, withChanges bool) error {
	number, err := parseNumber("a version", s.args[0])
	if err != nil {
		return err
	}
	v, err := post[control.Version](s, fmt.Sprintf("%s/%d/%s", versionsPath, number, action), question)
	return s.showVersion(v, err, withChanges)
}

func (a *app) reviewCommand(name, short string) *cobra.Command {
	var verdict control.Verdict
	cmd := &cobra.Command{
		Use:   name + " VERSION",
		Short: short,
		Long:  short + ". It takes someone other than the author.",
		Args:  exactly("a version"),
		Example: fmt.Sprintf(
			"  weir policy %s 7\n  weir policy %[1]s 7 --self-approve --reason 'no one else is on call'",
			name,
		),
	}
	addVerdictFlags(cmd, &verdict)
	return a.withAdmin(cmd, func(s *invocation) error { return s.actOnVersion(name, verdict, name == "approve") })
}

func (a *app) promoteCommand() *cobra.Command {
	var to control.Promotion
	var percent, budget float64
	cmd := &cobra.Command{
		Use:   "promote VERSION --to shadow|canary|enforce",
		Short: "Take a version to shadow, to a canary, or into force",
		Args:  exactly("a version"),
		Long:  "Take a version to shadow, to a canary, or into force. Only shadow needs no approval.\nA canary keeps the settings that are left out, so raising it needs only --percent.",
		Example: "  weir policy promote 7 --to shadow\n  weir policy promote 7 --to canary --percent 10 --by tenant --include acme --error-budget 1%\n" +
			"  weir policy promote 7 --to enforce",
	}
	f := cmd.Flags()
	f.Var(oneOf(&to.To, "shadow", "canary", "enforce"), "to", "the stage")
	f.Var(percentFlag{&percent, 1}, "percent", "the percentage of values that the canary has")
	f.StringVar(&to.By, "by", "", "the `attribute` whose values those are")
	f.StringSliceVar(
		&to.Include,
		"include",
		nil,
		"`values` that are in the canary whatever the percentage, in place of any before",
	)
	f.Var(
		percentFlag{&budget, 1},
		"error-budget",
		"roll the canary back by itself if it newly denies more than this share of its requests",
	)
	addAcknowledgeFlag(cmd, &to.Acknowledge)
	required(cmd, "to")
	return a.withAdmin(cmd, func(s *invocation) error {
		if f.Changed("percent") {
			to.Percent = &percent
		}
		if f.Changed("error-budget") {
			to.ErrorBudget = &budget
		}
		return s.actOnVersion("promote", to, false)
	})
}

func (a *app) rollbackCommand() *cobra.Command {
	const path = "/v1/policy/rollback"
	var request control.RollbackRequest
	var isDryRun bool
	cmd := &cobra.Command{
		Use: "rollback", Short: "End a rollout, or else return to the version enforced before", Args: cobra.NoArgs,
		Long: "End a rollout, or else return to the version enforced before, and show what that changes.\n" +
			"It needs no approval, but one that may let in callers who are kept out now needs an admin.\n" +
			"Each further rollback goes one version further back, and none goes to the starter policy.",
		Example: "  weir policy rollback --dry-run\n  weir policy rollback --from 7 --reason 'checkout is denied'",
	}
	cmd.Flags().StringVar(&request.Reason, "reason", "", "`why`, for the audit log")
	cmd.Flags().Int64Var(
		&request.From,
		"from",
		0,
		"refuse unless this is the `version` that goes, in case someone was quicker",
	)
	cmd.Flags().BoolVar(&isDryRun, "dry-run", false, "show what it would change, and change nothing")
	return a.withAdmin(cmd, func(s *invocation) error {
		if isDryRun {
			planned, err := get[control.Rollback](s, path)
			return s.show(planned, err, func() { s.printPlannedRollback(planned) })
		}
		done, err := post[control.Rollback](s, path, request)
		return s.show(done, err, func() { s.printRollback(done) })
	})
}

func (s *invocation) printPlannedRollback(r control.Rollback) {
	if r.Stage != "" {
		s.say(
			"a rollback would end the rollout of version %d (%s), and leave version %d enforced",
			r.From,
			r.Stage,
			r.Version,
		)
	} else {
		s.say("a rollback would take back version %d, and enforce version %d", r.From, r.Version)
	}
	s.printChanges("  ", r.Changes)
	if r.Weakens != nil {
		s.say(
			"It needs an admin, since it may let in callers who are kept out now: %s.",
			oneLine(strings.Join(r.Weakens, "; ")),
		)
	}
}

func (s *invocation) printRollback(r control.Rollback) {
	if r.Stage != "" {
		s.say("the rollout of version %d (%s) has ended; version %d is enforced", r.From, r.Stage, r.Version)
	} else {
		s.say("version %d is rolled back; version %d is enforced", r.From, r.Version)
	}
	if r.Stage != "" && r.Stage != fleet.Canary {
		s.say("That changes no answer. To take back version %d too, run this again.", r.Version)
		return
	}
	s.printChanges("  ", r.Changes)
	if r.Weakens != nil {
		s.warn([]string{"this may let in callers who were kept out: " + strings.Join(r.Weakens, "; ")})
	}
}
