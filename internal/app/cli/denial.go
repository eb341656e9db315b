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
	return groupCommand(
		"denial",
		"List the fleet's latest denials, and mark those that were wrong",
		"  weir denial list tenant=acme\n"+
			"  weir denial mark 065b0e1f3c2a10a1b2c3d4e5f6000001 --reason 'a paying customer at checkout'",
		a.listDenialsCommand(),
		a.markCommand("mark", "Mark a denial as wrong, so that reports count it as a false denial"),
		a.markCommand("unmark", "Remove the mark from a denial that was marked as wrong"),
	)
}

func (a *app) listDenialsCommand() *cobra.Command {
	var q control.DenialQuery
	cmd := &cobra.Command{
		Use:     "list [NAME=VALUE...]",
		Short:   "List the latest denials, optionally only those with the given attributes",
		Example: "  weir denial list tenant=acme --limit chat-user",
	}
	cmd.Flags().StringVar(&q.Limit, "limit", "", "only denials by the limit with this `name`")
	cmd.Flags().IntVar(&q.Most, "max", 20, "the most denials to list, up to 1000")
	return a.withAdmin(cmd, func(s *invocation) (err error) {
		q.Attributes, err = attributesOf(s.args)
		if err != nil {
			return err
		}
		page, err := post[control.DenialPage](s, denialsPath+"search", q)
		return s.show(page, err, func() {
			rows := rowsOf(page.Denials, func(x control.Explained) []any {
				wrong := "-"
				if x.Wrong != nil {
					wrong = "yes"
				}
				key := fmt.Sprintf("%.200s", cmp.Or(x.Key, "-"))
				return []any{x.Time, x.ID, x.PolicyVersion, cmp.Or(x.Limit, "-"), key, x.Reason, x.Alike, wrong}
			})
			s.table("no such denial is on record", "TIME\tID\tVERSION\tLIMIT\tKEY\tREASON\tALIKE\tWRONG", rows)
			if !page.SearchedSince.IsZero() {
				s.warn([]string{"the search went back only to " + formatTime(page.SearchedSince)})
			}
		})
	})
}

// markCommand returns `weir denial mark` or `weir denial unmark`, according to name.
func (a *app) markCommand(name, short string) *cobra.Command {
	marking := control.MarkRequest{Undo: name == "unmark"}
	cmd := &cobra.Command{
		Use:   name + " ID [NAME=VALUE...] --reason REASON",
		Short: short,
		Long: short + ".\n" +
			"Any attributes must match the denial's key.\n" +
			"If the denial has no stored record, they are needed for the mark to count for its tenant.",
		Args: func(cmd *cobra.Command, args []string) error {
			return exactArgs("a denial's id")(cmd, args[:min(len(args), 1)])
		},
		Example: "  weir denial " + name + " 065b0e1f3c2a10a1b2c3d4e5f6000001 --reason 'ticket 4711'",
	}
	cmd.Flags().StringVar(&marking.Reason, "reason", "", "`why` you are doing this, for the audit log")
	markRequired(cmd, "reason")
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
				s.say("denial %s is marked as wrong by %s, and counts against version %d in `weir report`",
					id, x.Wrong.By, x.PolicyVersion)
			}
		})
	})
}

func (a *app) resetCommand() *cobra.Command {
	var r admin.ResetRequest
	cmd := &cobra.Command{
		Use:   "reset ID [NAME=VALUE...] | --limit NAME [NAME=VALUE...]",
		Short: "Reset one counter to zero, on every node",
		Long: "Reset one counter on every node, so that its key has its full quota again. This cannot be undone.\n" +
			"Give the ID of a denial that the counter caused, or give --limit and the attributes of a request.\n" +
			"If the denial has no stored record, also give the attributes of its key.",
		Example: "  weir reset 065b0e1f3c2a10a1b2c3d4e5f6000001 --reason 'our retry bug used it up'\n" +
			"  weir reset --limit monthly-tokens tenant=acme --reason 'refund'",
	}
	cmd.Flags().StringVar(&r.Limit, "limit", "", "the limit's `name` (default: the one that decided the denial)")
	cmd.Flags().StringVar(&r.Reason, "reason", "", "`why` you are doing this, for the audit log")
	markRequired(cmd, "reason")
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
