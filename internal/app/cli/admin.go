package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/api/client"
)

// adminTimeout is long enough for a change that has to wait behind a large import.
const adminTimeout = 2 * time.Minute

// invocation is one run of a command that uses the admin API.
type invocation struct {
	*client.Client
	ctx       context.Context
	args      []string
	out, errs io.Writer
	json      bool
}

// withAdmin makes cmd connect to a node's admin API and then call run. It adds the flags for the
// connection, so call it after adding the command's own flags.
func (a *app) withAdmin(cmd *cobra.Command, run func(*invocation) error) *cobra.Command {
	var node nodeFlags
	cmd.Flags().SortFlags = false
	node.register(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		c, err := node.connectFor(adminTimeout)
		if err != nil {
			return err
		}
		defer c.Close()
		return run(&invocation{
			Client: c,
			ctx:    cmd.Context(),
			args:   args,
			out:    cmd.OutOrStdout(),
			errs:   cmd.ErrOrStderr(),
			json:   a.json,
		})
	}
	return cmd
}

// groupCommand returns a command that only has subcommands. It fails for a misspelled subcommand,
// where cobra would print the help and succeed.
func groupCommand(use, short, example string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short, Example: example, Args: cobra.NoArgs, RunE: showHelp}
	cmd.AddCommand(commands...)
	return cmd
}

func showHelp(cmd *cobra.Command, _ []string) error { return cmd.Help() }

// get sends a GET request to the admin API, and decodes the response.
func get[T any](s *invocation, path string) (response T, err error) {
	err = s.Admin(s.ctx, http.MethodGet, path, nil, &response)
	return response, err
}

// post sends a POST request to the admin API, and decodes the response. If no response comes, the
// error warns that the change may still have been made.
func post[T any](s *invocation, path string, request any) (response T, err error) {
	err = s.Admin(s.ctx, http.MethodPost, path, request, &response)
	if errors.Is(err, client.ErrNoResponse) && !errors.Is(err, syscall.ECONNREFUSED) {
		err = fmt.Errorf("%w; a change may have been made, which `weir audit` would show", err)
	}
	return response, err
}

// show returns err if that is not nil. Otherwise it prints response as JSON if --json is set, and
// calls printText if not.
func (s *invocation) show(response any, err error, printText func()) error {
	if err != nil {
		return err
	}
	if s.json {
		return printJSON(s.out, response)
	}
	printText()
	return nil
}

// say prints one formatted line to standard output.
func (s *invocation) say(format string, args ...any) { fmt.Fprintf(s.out, format+"\n", args...) }

// warn prints each warning on a line of standard error.
func (s *invocation) warn(warnings []string) {
	for _, warning := range warnings {
		fmt.Fprintln(s.errs, "warning:", oneLine(warning))
	}
}

// table prints rows in aligned columns, under a header whose titles are separated by tabs. If there
// are no rows, it prints the text none instead.
func (s *invocation) table(none, header string, rows [][]any) {
	if len(rows) == 0 {
		s.say("%s", none)
		return
	}
	w := tabwriter.NewWriter(s.out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, header)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			if t, isTime := cell.(time.Time); isTime {
				cell = formatTime(t)
			}
			cells[i] = oneLine(fmt.Sprint(cell))
		}
		fmt.Fprintln(w, strings.Join(cells, "\t"))
	}
	_ = w.Flush() // A failure to print cannot be reported either.
}

// rowsOf returns a table's rows, with the cells of one item in each.
func rowsOf[T any](items []T, cells func(T) []any) (rows [][]any) {
	for _, item := range items {
		rows = append(rows, cells(item))
	}
	return rows
}

// oneLine quotes a text that has a control character, which could break a table or drive the
// terminal. It returns other text unchanged.
func oneLine(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsGraphic(r) }) {
		return strconv.Quote(text)
	}
	return text
}

// formatTime formats t in UTC, and the zero time as "-".
func formatTime(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return t.UTC().Format(time.RFC3339)
}

// roundToSeconds converts milliseconds to a duration of whole seconds.
func roundToSeconds(milliseconds int64) time.Duration {
	return (time.Duration(milliseconds) * time.Millisecond).Round(time.Second)
}
