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

// adminTimeout lets a change wait for a large import before it.
const adminTimeout = 2 * time.Minute

// invocation is one run of a command that uses the admin API.
type invocation struct {
	*client.Client
	ctx       context.Context
	args      []string
	out, errs io.Writer
	json      bool
}

// withAdmin completes a command, after its own flags.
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
		return run(&invocation{c, cmd.Context(), args, cmd.OutOrStdout(), cmd.ErrOrStderr(), a.json})
	}
	return cmd
}

// group refuses a misspelled subcommand, where cobra would print the help and succeed.
func group(use, short, example string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short, Example: example, Args: cobra.NoArgs, RunE: showHelp}
	cmd.AddCommand(commands...)
	return cmd
}

func showHelp(cmd *cobra.Command, _ []string) error { return cmd.Help() }

func get[T any](s *invocation, path string) (answer T, err error) {
	err = s.Admin(s.ctx, http.MethodGet, path, nil, &answer)
	return answer, err
}

func post[T any](s *invocation, path string, question any) (answer T, err error) {
	err = s.Admin(s.ctx, http.MethodPost, path, question, &answer)
	if errors.Is(err, client.ErrNoAnswer) && !errors.Is(err, syscall.ECONNREFUSED) {
		err = fmt.Errorf("%w; a change may have been made, which `weir audit` would show", err)
	}
	return answer, err
}

// show prints an answer as JSON, or else in words.
func (s *invocation) show(answer any, err error, inWords func()) error {
	if err == nil && s.json {
		return printJSON(s.out, answer)
	}
	if err == nil {
		inWords()
	}
	return err
}

func (s *invocation) say(format string, args ...any) { fmt.Fprintf(s.out, format+"\n", args...) }

func (s *invocation) warn(warnings []string) {
	for _, warning := range warnings {
		fmt.Fprintln(s.errs, "warning:", oneLine(warning))
	}
}

// table prints rows of cells, or the words for none.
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
				cell = instant(t)
			}
			cells[i] = oneLine(fmt.Sprint(cell))
		}
		fmt.Fprintln(w, strings.Join(cells, "\t"))
	}
	_ = w.Flush() // there is nowhere to say so
}

func rowsOf[T any](items []T, cells func(T) []any) (rows [][]any) {
	for _, item := range items {
		rows = append(rows, cells(item))
	}
	return rows
}

// oneLine quotes a text that could break a table or drive a terminal.
func oneLine(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsGraphic(r) }) {
		return strconv.Quote(text)
	}
	return text
}

func instant(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return t.UTC().Format(time.RFC3339)
}

func ago(milliseconds int64) time.Duration {
	return (time.Duration(milliseconds) * time.Millisecond).Round(time.Second)
}
