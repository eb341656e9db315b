package cli

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/control"
)

const exemptionsPath = "/v1/exemptions"

func (a *app) exemptCommand() *cobra.Command {
	return group(
		"exempt",
		"Lift limits for some callers, for a while",
		"  weir exempt add tenant=acme --limit chat-user --for 2d --reason 'data import'\n  weir exempt approve 3",
		a.addExemptionCommand(),
		a.listExemptionsCommand(),
		a.judgeExemptionCommand("approve", "Put an exemption in force; it takes someone other than its author"),
		a.judgeExemptionCommand(
			"reject",
			"Turn an exemption down",
		),
		a.judgeExemptionCommand("revoke", "End an exemption now; it needs no approval"),
	)
}

// pairs reads NAME=VALUE arguments.
func pairs(args []string, example string, take func(name, value string)) error {
	for _, arg := range args {
		name, value, ok := strings.Cut(arg, "=")
		if !ok || name == "" {
			return usageError{fmt.Errorf("%q is not %s", arg, example)}
		}
		// Commands print an odd value in quotes, and people paste that back.
		if unquoted, err := strconv.Unquote(value); err == nil && value[0] == '"' {
			value = unquoted
		}
		take(name, value)
	}
	return nil
}

func (a *app) addExemptionCommand() *cobra.Command {
	r := control.ExemptionRequest{Terms: control.Terms{Match: map[string][]string{}}}
	var span time.Duration
	cmd := &cobra.Command{
		Use:     "add [NAME=VALUE...] --for DURATION --reason REASON",
		Short:   "Ask for an exemption, which lifts nothing until it is approved",
		Long:    "Ask for an exemption, which lifts nothing until it is approved. The pairs are a match, as in a policy;\ngive a name twice for either of two values.",
		Example: "  weir exempt add tenant=acme --limit chat-user --for 2d --reason 'data import'\n  weir exempt add ip=10.0.0.0/8 --expires 2027-01-15 --reason 'load test' --self-approve",
	}
	f := cmd.Flags()
	f.StringSliceVar(&r.Limits, "limit", nil, "the `name` of a limit to lift; repeat it, or use commas (default: all)")
	f.Var(spanFlag{&span}, "for", "how long it lasts, from now")
	f.Var(timeFlag{&r.Expires, 1}, "expires", "in place of that, when it ends")
	f.StringVar(&r.Reason, "reason", "", "`why`")
	f.StringVar(&r.Owner, "owner", "", "`who` answers for it (default: you)")
	f.BoolVar(
		&r.SelfApprove,
		"self-approve",
		false,
		"as an admin, put it in force at once; this is audited as a bypass",
	)
	required(cmd, "reason")
	return a.withAdmin(cmd, func(s *invocation) error {
		r.Seconds = int64((span + time.Second - 1) / time.Second)
		if r.Expires.IsZero() == (span == 0) {
			return usageError{errors.New("an exemption must end: give one of --for and --expires")}
		}
		if cmd.Flags().Changed("limit") && len(r.Limits) == 0 {
			return usageError{errors.New("--limit is empty; name a limit, or leave it out to lift them all")}
		}
		if err := pairs(
			s.args,
			"an attribute like tenant=acme",
			func(name, value string) { r.Match[name] = append(r.Match[name], value) },
		); err != nil {
			return err
		}
		return s.showExemption(post[control.Exemption](s, exemptionsPath, r))
	})
}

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
		s.say(
			"exemption %d is %s: %s for %s, until %s",
			x.ID,
			x.State,
			oneLine(limits),
			oneLine(match),
			instant(x.Expires),
		)
		if x.State == "proposed" {
			s.say("Next: someone else runs `weir exempt approve %d`.", x.ID)
		}
	})
}

func (a *app) judgeExemptionCommand(name, short string) *cobra.Command {
	var verdict control.Verdict
	cmd := &cobra.Command{
		Use:     name + " ID",
		Short:   short,
		Example: "  weir exempt " + name + " 3",
		Args:    exactly("an exemption's number"),
	}
	if name == "revoke" {
		cmd.Flags().StringVar(&verdict.Reason, "reason", "", "`why`, for the audit log")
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
		Short:   "List the open exemptions, and how often each was used",
		Example: "  weir exempt list --all",
		Args:    cobra.NoArgs,
	}
	cmd.Flags().BoolVar(&all, "all", false, "also the last 1000 that have ended")
	return a.withAdmin(cmd, func(s *invocation) error {
		list, err := get[map[string][]control.Exemption](s, fmt.Sprint(exemptionsPath, "?all=", all))
		return s.show(list, err, func() {
			s.table(
				"no exemptions",
				"ID\tSTATE\tFOR\tLIFTS\tEXPIRES\tUSES\tOWNER\tREVIEW\tREASON",
				rowsOf(list["exemptions"], func(x control.Exemption) []any {
					match, limits := exemptionScope(x)
					return []any{
						x.ID,
						x.State,
						match,
						limits,
						x.Expires,
						x.Uses,
						x.Owner,
						reviewWords(x.Review),
						x.Reason,
					}
				}),
			)
		})
	})
}
