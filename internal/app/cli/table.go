package cli

import (
	"fmt"
	"io"
	"maps"
	"net/url"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/frontend/admin"
	"github.com/weirhq/weir/internal/limit/policy"
)

func (a *app) tableCommand() *cobra.Command {
	return group("table", "Change a lookup's rows, with no new policy version",
		"  weir table import customers customers.csv\n  weir table set customers k-7f3a9c tenant=acme plan=pro",
		a.setRowCommand(), a.removeRowsCommand(), a.importCommand(), a.getRowCommand(), a.listRowsCommand())
}

func (s *invocation) tablePath(action string) string {
	return "/v1/tables/" + url.PathEscape(s.args[0]) + "/" + action
}

func (s *invocation) showEdited(done control.Edited, err error) error {
	s.warn(done.Warnings)
	return s.show(done, err, func() {
		s.say(
			"%s: %d added, %d changed, %d removed; %d in all",
			done.Table,
			done.Added,
			done.Changed,
			done.Removed,
			done.Rows,
		)
	})
}

func withKey(cmd *cobra.Command, args []string) error {
	return exactly("a table", "a row's key")(cmd, args[:min(len(args), 2)])
}

func (a *app) setRowCommand() *cobra.Command {
	var edit control.Edit
	cmd := &cobra.Command{
		Use: "set TABLE KEY [COLUMN=VALUE...]", Short: "Add a row, or change some of its cells", Args: withKey,
		Long:    "Add a row, or change some of its cells. The others stay, and COLUMN= empties one.",
		Example: "  weir table set customers k-7f3a9c tenant=acme plan=pro rate:chat-user=90/min",
	}
	cmd.Flags().StringVar(&edit.Reason, "reason", "", "`why`, for the audit log")
	return a.withAdmin(cmd, func(s *invocation) error {
		edit.Set = []policy.Row{{Key: s.args[1], Cells: map[string]string{}}}
		if err := pairs(
			s.args[2:],
			"a cell like plan=pro",
			func(column, text string) { edit.Set[0].Cells[column] = text },
		); err != nil {
			return err
		}
		return s.showEdited(post[control.Edited](s, s.tablePath("rows"), edit))
	})
}

func (a *app) removeRowsCommand() *cobra.Command {
	var edit control.Edit
	cmd := &cobra.Command{
		Use:     "remove TABLE KEY...",
		Short:   "Remove rows",
		Example: "  weir table remove customers k-7f3a9c",
		Args:    withKey,
	}
	cmd.Flags().StringVar(&edit.Reason, "reason", "", "`why`, for the audit log")
	return a.withAdmin(cmd, func(s *invocation) error {
		edit.Remove = s.args[1:]
		return s.showEdited(post[control.Edited](s, s.tablePath("rows"), edit))
	})
}

// openInput takes - for standard input.
func openInput(path string) (*os.File, error) {
	if path == "-" {
		return os.Stdin, nil
	}
	return os.Open(path)
}

func (a *app) importCommand() *cobra.Command {
	var replace bool
	var reason string
	cmd := &cobra.Command{
		Use:     "import TABLE FILE",
		Short:   "Set whole rows from a CSV file: all of them, or if one is faulty, none",
		Args:    exactly("a table", "a CSV file, or -"),
		Example: "  weir table import customers customers.csv --replace",
	}
	cmd.Flags().BoolVar(&replace, "replace", false, "also remove the rows that the file lacks")
	cmd.Flags().StringVar(&reason, "reason", "", "`why`, for the audit log")
	return a.withAdmin(cmd, func(s *invocation) error {
		file, err := openInput(s.args[1])
		if err != nil {
			return err
		}
		defer file.Close()
		content, err := io.ReadAll(io.LimitReader(file, control.MaxImportSize+1))
		if err != nil {
			return err
		}
		if len(content) > control.MaxImportSize {
			return fmt.Errorf("%s is larger than 64 MiB; import it in parts", s.args[1])
		}
		query := url.Values{"replace": {fmt.Sprint(replace)}, "reason": {reason}}
		return s.showEdited(post[control.Edited](s, s.tablePath("import?"+query.Encode()), content))
	})
}

func (s *invocation) printRows(rows []policy.Row) {
	s.table("no rows", "KEY\tCELLS", rowsOf(rows, func(row policy.Row) []any {
		var cells []string
		for _, column := range slices.Sorted(maps.Keys(row.Cells)) {
			cells = append(cells, policy.Printable(column)+"="+policy.Printable(row.Cells[column]))
		}
		return []any{row.Key, strings.Join(cells, " ")}
	}))
}

func (a *app) getRowCommand() *cobra.Command {
	return a.withAdmin(&cobra.Command{
		Use:     "get TABLE KEY",
		Short:   "Show one row",
		Example: "  weir table get customers k-7f3a9c",
		Args:    exactly("a table", "a row's key"),
	}, func(s *invocation) error {
		row, err := post[policy.Row](s, s.tablePath("find"), admin.RowKey{Key: s.args[1]})
		return s.show(row, err, func() { s.printRows([]policy.Row{row}) })
	})
}

func (a *app) listRowsCommand() *cobra.Command {
	return a.withAdmin(&cobra.Command{
		Use:     "list [TABLE]",
		Short:   "List the tables, or one table's rows",
		Example: "  weir table list customers",
		Args:    cobra.MaximumNArgs(1),
	}, func(s *invocation) error {
		if len(s.args) == 0 {
			list, err := get[map[string][]control.Table](s, "/v1/tables")
			return s.show(list, err, func() {
				s.table(
					"no tables",
					"TABLE\tROWS",
					rowsOf(list["tables"], func(t control.Table) []any { return []any{t.Name, t.Rows} }),
				)
			})
		}
		rows := []policy.Row{}
		for after := ""; ; after = rows[len(rows)-1].Key {
			page, err := get[map[string][]policy.Row](s, s.tablePath("rows?limit=1000&after="+url.QueryEscape(after)))
			rows = append(rows, page["rows"]...)
			if err != nil || len(page["rows"]) == 0 {
				return s.show(map[string]any{"rows": rows}, err, func() { s.printRows(rows) })
			}
		}
	})
}
