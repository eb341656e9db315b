package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/logfile"
	"github.com/weirhq/weir/internal/policy"
	"github.com/weirhq/weir/internal/replay"
	"github.com/weirhq/weir/internal/store/memory"
)

func (a *app) replayCommand() *cobra.Command {
	var (
		options    replay.Options
		policyFile string
		costs      []string
	)
	cmd := &cobra.Command{
		Use:   "replay --policy FILE [LOG...]",
		Short: "Run logs through a policy, and show who would have been denied",
		Long: "Run logs through a policy in the logs' own time, and show who would have been denied.\n" +
			"A log is an nginx or Apache access log, JSON Lines or CSV, and may be gzipped.\n" +
			"With no LOG, or with -, it reads standard input.",
		Example: "  weir replay --policy weir.yaml access.log access.log.1.gz\n" +
			"  weir replay --policy weir.yaml --cost tokens=Input+Output calls.csv",
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			options.Costs, err = replay.ParseCosts(costs)
			if err = cmp.Or(err, atLeast("reorder", options.Reorder, 0), atLeast("top", options.Top, 0), atLeast("max-keys", options.MaxKeys, 1)); err != nil {
				return usageError{err}
			}
			if len(args) == 0 {
				if args = []string{"-"}; isTerminal(os.Stdin) {
					return usageError{errors.New("name a log, or pipe one in")}
				}
			}
			if options.Policy, err = policy.Load(policyFile); err != nil {
				return fmt.Errorf("policy %s:\n%w", policyFile, err)
			}
			if options.Policy.NeedsTable() {
				options.Policy = options.Policy.WithoutLookup()
				cmd.PrintErrln("warning: the lookup's table is a control plane's, so the logs must have the attributes that its rows give")
			}
			return a.replay(cmd, options, args)
		},
	}
	f := cmd.Flags()
	f.SortFlags = false
	f.StringVar(&policyFile, "policy", "", "the policy `file`")
	f.StringArrayVar(&costs, "cost", nil, "where a unit's cost is, as `UNIT=COLUMN+COLUMN`; repeat it for several units")
	f.DurationVar(&options.Reorder, "reorder", replay.DefaultReorder, "how far out of order a line may be")
	f.IntVar(&options.Top, "top", replay.DefaultTop, "how many keys to list for each limit")
	f.Var(oneOf(&options.Format, logfile.Access, logfile.JSONLines, logfile.CSV), "format", "the logs' format (default: from their first lines)")
	f.Var(oneOf(&options.DateOrder, logfile.DayFirst, logfile.MonthFirst), "date-order", "how to read a date like 01/02/2026")
	f.IntVar(&options.MaxKeys, "max-keys", memory.DefaultMaxKeys, "the most counters to hold at once")
	required(cmd, "policy")
	return cmd
}

func (a *app) replay(cmd *cobra.Command, options replay.Options, paths []string) error {
	var logs []replay.Log
	var size int64
	for _, path := range paths {
		file, name := os.Stdin, "stdin"
		if path != "-" {
			var err error
			if file, err = os.Open(path); err != nil {
				return err
			}
			defer file.Close()
			name = path
		}
		if info, err := file.Stat(); err == nil && info.Mode().IsRegular() && size >= 0 {
			size += info.Size()
		} else {
			size = -1
		}
		logs = append(logs, replay.Log{Name: name, Reader: file})
	}
	endProgress := showProgress(logs, size)
	report, err := replay.Run(cmd.Context(), options, logs)
	endProgress()
	switch {
	case err != nil:
	case a.json:
		err = printJSON(cmd.OutOrStdout(), report)
	default:
		err = report.Print(cmd.OutOrStdout())
	}
	if err == nil && report.Requests == 0 && report.Skipped > 0 {
		first := report.SkippedLines[0]
		cmd.PrintErrf("weir: no line could be read; %s: line %d: %s\n", first.File, first.Line, first.Reason)
		return errReported
	}
	return err
}

// showProgress draws a bar on a terminal. A size below zero is unknown.
func showProgress(logs []replay.Log, size int64) (end func()) {
	if !isTerminal(os.Stderr) || size == 0 {
		return func() {}
	}
	bar := progressbar.NewOptions64(size,
		progressbar.OptionSetWriter(os.Stderr), progressbar.OptionSetDescription("replaying"), progressbar.OptionShowBytes(true),
		progressbar.OptionThrottle(100*time.Millisecond), progressbar.OptionSetRenderBlankState(true), progressbar.OptionClearOnFinish())
	// Neither a file that grows past its size nor a failure to draw stops the replay.
	progress := writerFunc(func(p []byte) { _ = bar.Add(len(p)) })
	for i := range logs {
		logs[i].Reader = io.TeeReader(logs[i].Reader, progress)
	}
	return func() { _ = bar.Finish() }
}

type writerFunc func([]byte)

func (f writerFunc) Write(p []byte) (int, error) {
	f(p)
	return len(p), nil
}
