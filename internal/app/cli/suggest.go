package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/tools/replay"
)

func (a *app) suggestCommand() *cobra.Command {
	var reading logFlags
	wish := replay.Wish{Share: 0.01, Of: replay.OfRequests}
	cmd := &cobra.Command{
		Use:   "suggest [LOG...]",
		Short: "Print a policy that would have denied only a chosen share of the logs' traffic",
		Long:  "Print a policy with the lowest rate for each caller that would have denied at most a chosen share of the requests, or of the callers.\n" + logFormats,
		Example: "  weir suggest access.log > weir.yaml\n  weir suggest --deny 0.5% --of callers --per tenant decisions.jsonl\n" +
			"  weir suggest --cost tokens=Input+Output calls.csv",
		RunE: func(cmd *cobra.Command, args []string) error {
			paths, err := reading.check(args)
			wish.Reading = reading.Reading
			if err != nil {
				return err
			}
			if len(wish.Costs) > 1 {
				return usageError{errors.New("a suggestion counts one unit; give --cost once")}
			}
			for i := range wish.Per {
				wish.Per[i] = strings.TrimSpace(wish.Per[i])
			}
			var s *replay.Suggestion
			if err := withLogs(paths, func(logs []replay.Log) (err error) {
				s, err = replay.Suggest(cmd.Context(), wish, logs)
				return err
			}); err != nil {
				return err
			}
			if a.json {
				return printJSON(cmd.OutOrStdout(), s)
			}
			for _, warning := range s.Warnings {
				cmd.PrintErrln("warning:", oneLine(warning))
			}
			_, err = fmt.Fprint(cmd.OutOrStdout(), s.Policy)
			return err
		},
	}
	f := cmd.Flags()
	f.SortFlags = false
	f.Var(percentFlag{&wish.Share, 100}, "deny", "the most that may be denied")
	f.Var(oneOf(&wish.Of, replay.OfRequests, replay.OfCallers), "of", "what that is a share of")
	f.StringSliceVar(
		&wish.Per,
		"per",
		nil,
		"the `attributes` that tell callers apart (default: the first of user, tenant and ip that nine lines in ten have)",
	)
	f.StringVar(&wish.Period, "period", "min", "the rate's `period`, such as s, min, h or day")
	f.StringVar(&wish.Owner, "owner", "platform", "`who` answers for the limits")
	reading.register(f)
	return cmd
}
