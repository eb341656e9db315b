package cli

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/tools/logfile"
	"github.com/weirhq/weir/internal/tools/replay"
)

const logFormats = "A log is an nginx or Apache access log, " +
	"Weir's decision log, JSON Lines or CSV, and may be gzipped.\n" +
	"With no LOG, or with -, standard input is read."

// logFlags are the flags that say how to read request logs.
type logFlags struct {
	replay.ReadOptions
	costs []string
}

func (l *logFlags) register(f *pflag.FlagSet) {
	f.StringArrayVar(&l.costs, "cost", nil, "the log columns that add up to a unit's cost, as `UNIT=COLUMN+COLUMN`")
	f.DurationVar(&l.Reorder, "reorder", replay.DefaultReorder, "how far out of time order a log line may be")
	f.Var(oneOf(&l.Format, logfile.Access, logfile.JSONLines, logfile.CSV), "format",
		"the logs' format (default: detected from their first lines)")
	f.Var(oneOf(&l.DateOrder, logfile.DayFirst, logfile.MonthFirst), "date-order", "how to read a date like 01/02/2026")
}

// check checks the flags, and returns the paths of the logs, with "-" for standard input.
func (l *logFlags) check(args []string) (paths []string, err error) {
	l.Costs, err = replay.ParseCosts(l.costs)
	err = cmp.Or(err, atLeast("reorder", l.Reorder, 0))
	if err != nil {
		return nil, usageError{err}
	}
	if len(args) > 0 {
		return args, nil
	}
	if isTerminal(os.Stdin) {
		return nil, usageError{errors.New("name a log, or pipe one in")}
	}
	return []string{"-"}, nil
}

func (a *app) replayCommand() *cobra.Command {
	var (
		options replay.Options
		reading logFlags
		names   replay.Names
		page    string
	)
	cmd := &cobra.Command{
		Use:   "replay --policy FILE [LOG...]",
		Short: "Replay request logs against a policy, and show who would have been denied",
		Long: "Replay request logs against a policy, " +
			"using the logs' timestamps, and show who would have been denied.\n" + logFormats,
		Example: "  weir replay --policy weir.yaml access.log access.log.1.gz\n" +
			"  weir replay --policy new.yaml --against old.yaml --html report.html access.log\n" +
			"  weir replay --policy weir.yaml --cost tokens=Input+Output calls.csv",
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			names.Logs, err = reading.check(args)
			err = cmp.Or(
				err,
				atLeast("top", options.Top, 0),
				atLeast("max-keys", options.MaxKeys, 1),
				checkPage(page, names),
			)
			if err != nil {
				return err
			}
			options.Policy, err = loadForReplay(cmd, names.Policy)
			if err == nil && names.Against != "" {
				options.Against, err = loadForReplay(cmd, names.Against)
			}
			options.ReadOptions = reading.ReadOptions
			if err != nil {
				return err
			}
			return a.replay(cmd, options, names, page)
		},
	}
	f := cmd.Flags()
	f.SortFlags = false
	f.StringVar(&names.Policy, "policy", "", "the policy `file`")
	f.StringVar(&names.Against, "against", "", "an older policy `file` to compare with --policy")
	f.StringVar(&page, "html", "", "also write a report with charts to this `file`")
	reading.register(f)
	f.IntVar(&options.Top, "top", replay.DefaultTop, "how many keys to list for each limit")
	f.IntVar(&options.MaxKeys, "max-keys", memory.DefaultMaxKeys, "the most counters to hold at once")
	markRequired(cmd, "policy")
	return cmd
}

// checkPage checks page, the value of --html, before a long replay starts. If someone forgets the
// report's name, the flag takes the path of a log instead, and that log must not be overwritten.
func checkPage(page string, names replay.Names) error {
	if page == "" {
		return nil
	}
	if folder, err := os.Stat(filepath.Dir(page)); err != nil || !folder.IsDir() {
		return usageError{fmt.Errorf("--html: there is no folder %s", filepath.Dir(page))}
	}
	_, err := os.Stat(page)
	isOtherFile := err == nil && !strings.HasPrefix(strings.ToLower(filepath.Ext(page)), ".htm")
	if isOtherFile || slices.Contains(names.Logs, page) {
		return usageError{fmt.Errorf("--html would overwrite %s; name a report, like --html report.html", page)}
	}
	return nil
}

// loadForReplay loads a policy file. It drops a lookup whose rows are in a control plane, with a
// warning.
func loadForReplay(cmd *cobra.Command, file string) (*policy.Policy, error) {
	p, err := policy.Load(file)
	if err != nil {
		return nil, fmt.Errorf("policy %s:\n%w", file, err)
	}
	if p.NeedsTable() {
		cmd.PrintErrln(
			"warning: the lookup's table is a control plane's, so the logs must have the attributes that its rows give",
		)
		return p.WithoutLookup(), nil
	}
	return p, nil
}

// withLogs opens the logs at paths, calls read, and shows its progress.
func withLogs(paths []string, read func([]replay.Log) error) error {
	var logs []replay.Log
	var size int64
	for _, path := range paths {
		file := os.Stdin
		name := "stdin"
		if path != "-" {
			var err error
			file, err = os.Open(path)
			if err != nil {
				return err
			}
			defer file.Close()
			name = path
		}
		if info, err := file.Stat(); err == nil && info.Mode().IsRegular() && size >= 0 {
			size += info.Size()
		} else {
			size = -1 // The total size is unknown.
		}
		logs = append(logs, replay.Log{Name: name, Reader: file})
	}
	endProgress := showProgress(logs, size)
	defer endProgress()
	return read(logs)
}

func (a *app) replay(cmd *cobra.Command, options replay.Options, names replay.Names, page string) error {
	var report *replay.Report
	err := withLogs(names.Logs, func(logs []replay.Log) (err error) {
		report, err = replay.Run(cmd.Context(), options, logs)
		return err
	})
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
	if err != nil || page == "" {
		return err
	}
	var html bytes.Buffer
	if err := report.WriteHTML(&html, names); err != nil {
		return err
	}
	return os.WriteFile(page, html.Bytes(), 0o666)
}

// showProgress draws a progress bar as the logs are read, if standard error is a terminal. A size
// below zero means that the size is unknown.
func showProgress(logs []replay.Log, size int64) (end func()) {
	if !isTerminal(os.Stderr) || size == 0 {
		return func() {}
	}
	bar := progressbar.NewOptions64(
		size,
		progressbar.OptionSetWriter(os.Stderr),
		progressbar.OptionSetDescription("reading"),
		progressbar.OptionShowBytes(true),
		progressbar.OptionThrottle(100*time.Millisecond),
		progressbar.OptionSetRenderBlankState(true),
		progressbar.OptionClearOnFinish(),
	)
	// Neither a file that grows past its size nor a failure to draw stops the replay.
	progress := writerFunc(func(p []byte) { _ = bar.Add(len(p)) })
	for i := range logs {
		logs[i].Reader = io.TeeReader(logs[i].Reader, progress)
	}
	return func() { _ = bar.Finish() }
}

// writerFunc is an io.Writer that never fails.
type writerFunc func([]byte)

func (f writerFunc) Write(p []byte) (int, error) {
	f(p)
	return len(p), nil
}
