package cli

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/control"
)

const exemptionsPath = "/v1/exemptions"

func (a *app) exemptCommand() *cobra.Command {
	return groupCommand(
		"exempt",
		"Exempt some callers from limits for a limited time",
		"  weir exempt add tenant=acme --limit chat-user --for 2d --reason 'data import'\n"+
			"  weir exempt approve 3",
		a.addExemptionCommand(),
		a.listExemptionsCommand(),
		a.judgeExemptionCommand("approve", "Approve someone else's exemption, which makes it active"),
		a.judgeExemptionCommand("reject", "Reject an exemption"),
		a.judgeExemptionCommand("revoke", "End an exemption now, without approval"),
	)
}

func (a *app) addExemptionCommand() *cobra.Command {
	r := control.ExemptionRequest{Terms: control.Terms{Match: map[string][]string{}}}
	var span time.Duration
	cmd := &cobra.Command{
		Use:   "add [NAME=VALUE...] --for DURATION --reason REASON",
		Short: "Request an exemption, which has no effect until it is approved",
		Long: "Request an exemption, which has no effect until it is approved.\n" +
			"The NAME=VALUE pairs select requests, like a match in a policy. " +
			"Repeat a name to match any of several values.",
		Example: "  weir exempt add tenant=acme --limit chat-user --for 2d --reason 'data import'\n" +
			"  weir exempt add ip=10.0.0.0/8 --expires 2027-01-15 --reason 'load test' --self-approve",
	}
	f := cmd.Flags()
	f.StringSliceVar(&r.Limits, "limit", nil, "the `name` of a limit to lift; repeat it, or use commas (default: all)")
	f.Var(spanFlag{&span}, "for", "how long the exemption lasts, from now")
	f.Var(timeFlag{&r.Expires, 1}, "expires", "when the exemption ends; an alternative to --for")
	f.StringVar(&r.Reason, "reason", "", "`why` the exemption is needed")
	f.StringVar(&r.Owner, "owner", "", "`who` is responsible for the exemption (default: you)")
	f.BoolVar(&r.SelfApprove, "self-approve", false,
		"as an admin, approve the exemption at once; the audit log records a bypass")
	markRequired(cmd, "reason")
	return a.withAdmin(cmd, func(s *invocation) error {
		r.Seconds = wholeSeconds(span)
		if r.Expires.IsZero() == (span == 0) {
			return usageError{errors.New("an exemption must end: give one of --for and --expires")}
		}
		if cmd.Flags().Changed("limit") && len(r.Limits) == 0 {
			return usageError{errors.New("--limit is empty; name a limit, or leave it out to lift them all")}
		}
		addValue := func(name, value string) { r.Match[name] = append(r.Match[name], value) }
		if err := parsePairs(s.args, "an attribute like tenant=acme", addValue); err != nil {
			return err
		}
		return s.showExemption(post[control.Exemption](s, exemptionsPath, r))
	})
}

// exemptionScope describes whom an exemption covers, and which limits it lifts.
func exemptionScope(x control.Exemption) (match, limits string) {
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(x.Match)) {
		parts = append(parts, name+"="+strings.Join(x.Match[name], "|"))
	}
	return cmp.Or(strings.Join(parts, " "), "everyone"), cmp.Or(strings.Join(x.Limits, ", "), "every limit")
}

func (s *invocation) showExemption(x control.Exemption, err error) error {
	s.warn(x.Warnings)
	return s.show(x, err, func() {
		match, limits := exemptionScope(x)
		s.say("exemption %d is %s: %s for %s, until %s",
			x.ID, x.State, oneLine(limits), oneLine(match), formatTime(x.Expires))
		if x.State == "proposed" {
			s.say("Next: someone else runs `weir exempt approve %d`.", x.ID)
		}
	})
}

// judgeExemptionCommand returns `weir exempt approve`, `reject` or `revoke`, according to name.
func (a *app) judgeExemptionCommand(name, short string) *cobra.Command {
	var verdict control.Verdict
	cmd := &cobra.Command{
		Use:     name + " ID",
		Short:   short,
		Example: "  weir exempt " + name + " 3",
		Args:    exactArgs("an exemption's number"),
	}
	if name == "revoke" {
		cmd.Flags().StringVar(&verdict.Reason, "reason", "", "`why` you are doing this, for the audit log")
	} else {
		addVerdictFlags(cmd, &verdict)
	}
	return a.withAdmin(cmd, func(s *invocation) error {
		id, err := parseNumber("an exemption", s.args[0])
		if err != nil {
			return err
		}
		return s.showExemption(post[control.Exemption](s, fmt.Sprintf("%s/%d/%s", exemptionsPath, id, name), verdict))
	})
}

func (a *app) listExemptionsCommand() *cobra.Command {
	var all bool
	cmd := &cobra.Command{
		Use:     "list",
		Short:   "List the proposed and active exemptions, and how often each was used",
		Example: "  weir exempt list --all",
		Args:    cobra.NoArgs,
	}
	cmd.Flags().BoolVar(&all, "all", false, "also list the last 1000 exemptions that have ended")
	return a.withAdmin(cmd, func(s *invocation) error {
		list, err := get[map[string][]control.Exemption](s, fmt.Sprint(exemptionsPath, "?all=", all))
		return s.show(list, err, func() {
			rows := rowsOf(list["exemptions"], func(x control.Exemption) []any {
				match, limits := exemptionScope(x)
				return []any{
					x.ID,
					x.State,
					match,
					limits,
					x.Expires,
					x.Uses,
					x.Owner,
					describeReview(x.Review),
					x.Reason,
				}
			})
			s.table("no exemptions", "ID\tSTATE\tFOR\tLIFTS\tEXPIRES\tUSES\tOWNER\tREVIEW\tREASON", rows)
		})
	})
}
