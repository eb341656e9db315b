package cli

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/frontend/admin"
	"github.com/weirhq/weir/internal/limit/policy"
)

func (a *app) denialCommand() *cobra.Command {
	return group(
		"denial",
		"List the fleet's latest denials, and mark those that were wrong",
		"  weir denial list tenant=acme\n  weir denial mark 065b0e1f3c2a10a1b2c3d4e5f6000001 --reason 'a paying customer at checkout'",
		a.listDenialsCommand(),
		a.markCommand("mark", "Mark a denial as wrong, which reports count as a false denial"),
		a.markCommand("unmark", "Take that mark back"),
	)
}

func (a *app) listDenialsCommand() *cobra.Command {
	var q control.DenialQuery
	cmd := &cobra.Command{
		Use:     "list [NAME=VALUE...]",
		Short:   "List the latest denials, or those with these attributes",
		Example: "  weir denial list tenant=acme --limit chat-user",
	}
	cmd.Flags().StringVar(&q.Limit, "limit", "", "only those that the limit of this `name` decided")
	cmd.Flags().IntVar(&q.Most, "max", 20, "how many, up to 1000")
	return a.withAdmin(cmd, func(s *invocation) (err error) {
		q.Attributes, err = attributesOf(s.args)
		if err != nil {
			return err
		}
		page, err := post[control.DenialPage](s, denialsPath+"search", q)
		return s.show(page, err, func() {
			s.table(
				"no such denial is on record",
				"TIME\tID\tVERSION\tLIMIT\tKEY\tREASON\tALIKE\tWRONG",
				rowsOf(page.Denials, func(x control.Explained) []any {
					return []any{
						x.Time,
						x.ID,
						x.PolicyVersion,
						cmp.Or(x.Limit, "-"),
						fmt.Sprintf("%.200s", cmp.Or(x.Key, "-")),
						x.Reason,
						x.Alike,
						map[bool]string{true: "yes", false: "-"}[x.Wrong != nil],
					}
				}),
			)
			if !page.SearchedSince.IsZero() {
				s.warn([]string{"the search went back only to " + instant(page.SearchedSince)})
			}
		})
	})
}

func (a *app) markCommand(name, short string) *cobra.Command {
	marking := control.MarkRequest{Undo: name == "unmark"}
	cmd := &cobra.Command{
		Use:   name + " ID [NAME=VALUE...] --reason REASON",
		Short: short,
		Long:  short + ".\nAttributes must be those of its key. They let a denial that has no record count for its tenant.",
		Args: func(cmd *cobra.Command, args []string) error {
			return exactly("a denial's id")(cmd, args[:min(len(args), 1)])
		},
		Example: "  weir denial " + name + " 065b0e1f3c2a10a1b2c3d4e5f6000001 --reason 'ticket 4711'",
	}
	cmd.Flags().StringVar(&marking.Reason, "reason", "", "`why`, for the audit log")
	required(cmd, "reason")
	return a.withAdmin(cmd, func(s *invocation) error {
		id, attributes, err := denialOf(s.args)
		if err != nil {
			return err
		}
		marking.Attributes = attributes
		x, err := post[control.Explained](s, denialsPath+id.String()+"/mark", marking)
		return s.show(x, err, func() {
			if x.Wrong == nil {
				s.say("denial %s is not marked as wrong", id)
			} else {
				s.say(
					"denial %s is marked as wrong by %s, and counts against version %d in `weir report`",
					id,
					x.Wrong.By,
					x.PolicyVersion,
				)
			}
		})
	})
}

func (a *app) resetCommand() *cobra.Command {
	var r admin.ResetRequest
	cmd := &cobra.Command{
		Use:   "reset ID [NAME=VALUE...] | --limit NAME [NAME=VALUE...]",
		Short: "Empty one counter, on every node",
		Long: "Empty one counter, on every node, so that its key has its whole quota again. It cannot be undone.\n" +
			"Name a denial that the counter gave, or the limit and the attributes of a request that it applies to.\n" +
			"A denial that has no record needs the attributes of its key too.",
		Example: "  weir reset 065b0e1f3c2a10a1b2c3d4e5f6000001 --reason 'our retry bug used it up'\n  weir reset --limit monthly-tokens tenant=acme --reason 'refund'",
	}
	cmd.Flags().StringVar(&r.Limit, "limit", "", "the limit's `name` (default: the one that decided the denial)")
	cmd.Flags().StringVar(&r.Reason, "reason", "", "`why`, for the audit log")
	required(cmd, "reason")
	return a.withAdmin(cmd, func(s *invocation) (err error) {
		switch {
		case namesID(s.args):
			r.Denial, r.Attributes, err = denialOf(s.args)
		case r.Limit == "":
			err = usageError{errors.New("name a denial's id, or a --limit and attributes")}
		default:
			r.Attributes, err = attributesOf(s.args)
		}
		if err != nil {
			return err
		}
		done, err := post[admin.ResetReceipt](s, "/v1/counters/reset", r)
		s.warn(done.Warnings)
		return s.show(done, err, func() {
			state := "is reset"
			if len(done.Warnings) > 0 {
				state = "is not reset yet"
			}
			s.say("the counter of %s for %.200s %s", policy.Printable(done.Limit), done.Key, state)
		})
	})
}
