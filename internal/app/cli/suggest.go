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
	options := replay.SuggestOptions{Share: 0.01, Of: replay.OfRequests}
	cmd := &cobra.Command{
		Use:   "suggest [LOG...]",
		Short: "Suggest a policy from request logs",
		Long: "Read request logs, and print a policy with one rate limit per caller.\n" +
			"Its rate is the lowest that would have denied at most the share given by --deny.\n" + logFormats,
		Example: "  weir suggest access.log > weir.yaml\n" +
			"  weir suggest --deny 0.5% --of callers --per tenant decisions.jsonl\n" +
			"  weir suggest --cost tokens=Input+Output calls.csv",
		RunE: func(cmd *cobra.Command, args []string) error {
			paths, err := reading.check(args)
			options.ReadOptions = reading.ReadOptions
			if err != nil {
				return err
			}
			if len(options.Costs) > 1 {
				return usageError{errors.New("a suggestion counts one unit; give --cost once")}
			}
			for i := range options.Per {
				options.Per[i] = strings.TrimSpace(options.Per[i])
			}
			var s *replay.Suggestion
			err = withLogs(paths, func(logs []replay.Log) (err error) {
				s, err = replay.Suggest(cmd.Context(), options, logs)
				return err
			})
			if err != nil {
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
	f.Var(percentFlag{&options.Share, 100}, "deny", "the largest share that the policy may deny")
	f.Var(oneOf(&options.Of, replay.OfRequests, replay.OfCallers), "of",
		"whether --deny is a share of requests or of callers")
	f.StringSliceVar(&options.Per, "per", nil,
		"the `attributes` that tell callers apart (default: "+
			"the first of user, tenant and ip that 90% of the lines have)")
	f.StringVar(&options.Period, "period", "min", "the rate's `period`, such as s, min, h or day")
	f.StringVar(&options.Owner, "owner", "platform", "`who` is responsible for the limits")
	reading.register(f)
	return cmd
}
