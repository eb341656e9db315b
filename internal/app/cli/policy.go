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
	return groupCommand(
		"policy",
		"Change the policy: propose, approve, roll out and roll back",
		"  weir policy apply weir.yaml --reason 'lower chat-user'\n  weir policy rollback",
		a.proposeCommand(
			"propose",
			versionsPath,
			"Propose a new version, which has no effect until it is approved and promoted",
		),
		a.proposeCommand("apply", "/v1/policy/apply", "As an admin, propose, self-approve and enforce in one step"),
		a.reviewCommand("approve", "Approve a version, so that it can be promoted to a canary or enforced"),
		a.reviewCommand("reject", "Reject a version permanently"),
		a.promoteCommand(),
		a.rollbackCommand(),
		a.historyCommand(),
		a.showCommand(),
		a.diffCommand(),
		a.policyStatusCommand(),
	)
}

// proposeCommand returns `weir policy propose` or `weir policy apply`, which posts to path.
func (a *app) proposeCommand(name, path, short string) *cobra.Command {
	var proposal control.Proposal
	cmd := &cobra.Command{
		Use:   name + " FILE --reason REASON",
		Short: short,
		Args:  exactArgs("a policy file"),
		Long: short + ".\n" +
			"If the file is already enforced, or repeats an open proposal, the command succeeds and stores nothing.",
		Example: "  weir policy " + name + " weir.yaml --reason 'lower chat-user'",
	}
	f := cmd.Flags()
	f.StringVar(&proposal.Reason, "reason", "", "`why` you are making the change, for the history and the audit log")
	f.StringVar(&proposal.Owner, "owner", "",
		"`who` is responsible for the version (default: the policy's owner, else you)")
	f.Var(timeFlag{&proposal.EffectiveAt, 1}, "at", "take effect no sooner than this time, or this long from now")
	f.Int64Var(&proposal.Base, "base", 0, "the `version` that you edited; fail if it is no longer enforced")
	addAcknowledgeFlag(cmd, &proposal.Acknowledge)
	markRequired(cmd, "reason")
	return a.withAdmin(cmd, func(s *invocation) (err error) {
		var v control.Version
		proposal.Document, err = policy.ReadDocument(s.args[0])
		if err == nil {
			v, err = post[control.Version](s, path, proposal)
		}
		return s.showVersion(v, s.reportPolicyErrors(s.args[0], err), true)
	})
}

func addAcknowledgeFlag(cmd *cobra.Command, names *[]string) {
	cmd.Flags().StringArrayVar(names, "acknowledge", nil,
		"accept that the budget with this `name` loses its recorded usage; repeat it for several")
}

// reportPolicyErrors prints a policy's mistakes as `weir validate` does, if err lists any, and then
// returns errReported. It returns any other error unchanged.
func (s *invocation) reportPolicyErrors(file string, err error) error {
	problems, _ := errors.AsType[yamlfile.Problems](err)
	if refusal, ok := errors.AsType[httperr.Problem](err); ok {
		problems = refusal.Errors
	}
	if problems == nil {
		return err
	}
	printErrors(s.errs, file, problems)
	if s.json {
		// A failure does not matter, since the problems are on stderr too.
		_ = printJSON(s.out, map[string]any{"error": problems.Error(), "errors": problems})
	}
	return errReported
}

// showVersion prints the state of a version after a change, and suggests the next step.
func (s *invocation) showVersion(v control.Version, err error, withChanges bool) error {
	s.warn(v.Warnings)
	return s.show(v, err, func() {
		state := strings.ReplaceAll(v.State, "_", " ")
		if v.Rollout != nil && v.Review != nil {
			state = "approved, and " + describeRollout(v.Rollout)
		} else if v.Rollout != nil {
			state = describeRollout(v.Rollout)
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
				"Next: someone else runs `weir policy approve %d`. "+
					"Meanwhile `weir policy promote %[1]d --to shadow` tries it.",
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
	cmd.Flags().StringVar(&v.Reason, "reason", "", "`why` you are doing this, for the audit log")
	cmd.Flags().BoolVar(&v.SelfApprove, "self-approve", false,
		"as an admin, review your own proposal; needs --reason, and the audit log records a bypass")
}

// actOnVersion posts the body question to an action, such as "approve", of the version that the
// command's first argument numbers. It prints the result.
func (s *invocation) actOnVersion(action string, question any, withChanges bool) error {
	number, err := parseNumber("a version", s.args[0])
	if err != nil {
		return err
	}
	v, err := post[control.Version](s, fmt.Sprintf("%s/%d/%s", versionsPath, number, action), question)
	return s.showVersion(v, err, withChanges)
}

// reviewCommand returns `weir policy approve` or `weir policy reject`, according to name.
func (a *app) reviewCommand(name, short string) *cobra.Command {
	var verdict control.Verdict
	cmd := &cobra.Command{
		Use:   name + " VERSION",
		Short: short,
		Long:  short + ".\nThe reviewer must be someone other than the author.",
		Args:  exactArgs("a version"),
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
		Short: "Run a version in shadow or as a canary, or enforce it",
		Args:  exactArgs("a version"),
		Long: "Move a version to a stage of its rollout. Every stage but shadow needs approval.\n" +
			"  shadow   evaluate it next to the enforced version, and deny no one\n" +
			"  canary   enforce it for some callers\n" +
			"  enforce  enforce it for everyone\n" +
			"A running canary keeps the settings that you leave out, so widening it needs only --percent.",
		Example: "  weir policy promote 7 --to shadow\n" +
			"  weir policy promote 7 --to canary --percent 10 --by tenant --include acme --error-budget 1%\n" +
			"  weir policy promote 7 --to enforce",
	}
	f := cmd.Flags()
	f.Var(oneOf(&to.To, "shadow", "canary", "enforce"), "to", "the stage to move the version to")
	f.Var(percentFlag{&percent, 1}, "percent", "the percentage of callers that are in the canary")
	f.StringVar(&to.By, "by", "", "the `attribute` that picks the canary's callers, such as tenant")
	f.StringSliceVar(&to.Include, "include", nil,
		"`values` of --by that are always in the canary; replaces the earlier list")
	f.Var(percentFlag{&budget, 1}, "error-budget",
		"roll the canary back automatically if it newly denies more than this share of its requests")
	addAcknowledgeFlag(cmd, &to.Acknowledge)
	markRequired(cmd, "to")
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
		Use:   "rollback",
		Short: "End the current rollout, or return to the previously enforced version",
		Args:  cobra.NoArgs,
		Long: "End the current rollout. If there is none, return to the previously enforced version.\n" +
			"A rollback needs no approval. It needs an admin if it may admit callers who are denied now.\n" +
			"Each further rollback goes one version further back, but never to the starter policy.",
		Example: "  weir policy rollback --dry-run\n" +
			"  weir policy rollback --from 7 --reason 'checkout is denied'",
	}
	cmd.Flags().StringVar(&request.Reason, "reason", "", "`why` you are doing this, for the audit log")
	cmd.Flags().Int64Var(&request.From, "from", 0,
		"the `version` to roll back; fail if someone else has already rolled it back")
	cmd.Flags().BoolVar(&isDryRun, "dry-run", false, "show what the rollback would change, and change nothing")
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
		s.say("a rollback would end the rollout of version %d (%s), and leave version %d enforced",
			r.From, r.Stage, r.Version)
	} else {
		s.say("a rollback would take back version %d, and enforce version %d", r.From, r.Version)
	}
	s.printChanges("  ", r.Changes)
	if r.Weakens != nil {
		s.say("It needs an admin, since it may let in callers who are kept out now: %s.",
			oneLine(strings.Join(r.Weakens, "; ")))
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
