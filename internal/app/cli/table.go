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
	return groupCommand("table", "Manage the lookup tables that a policy reads, without a new policy version",
		"  weir table import customers customers.csv\n  weir table set customers k-7f3a9c tenant=acme plan=pro",
		a.setRowCommand(), a.removeRowsCommand(), a.importCommand(), a.getRowCommand(), a.listRowsCommand())
}

// tablePath returns the API's path for an action on the table in the first argument.
func (s *invocation) tablePath(action string) string {
	return "/v1/tables/" + url.PathEscape(s.args[0]) + "/" + action
}

func (s *invocation) showEdited(done control.Edited, err error) error {
	s.warn(done.Warnings)
	return s.show(done, err, func() {
		s.say("%s: %d added, %d changed, %d removed; %d in all",
			done.Table, done.Added, done.Changed, done.Removed, done.Rows)
	})
}

// tableAndKeyArgs requires a table and a row's key, and allows more arguments after those.
func tableAndKeyArgs(cmd *cobra.Command, args []string) error {
	return exactArgs("a table", "a row's key")(cmd, args[:min(len(args), 2)])
}

func (a *app) setRowCommand() *cobra.Command {
	var edit control.Edit
	cmd := &cobra.Command{
		Use:   "set TABLE KEY [COLUMN=VALUE...]",
		Short: "Add a row, or change some of its cells",
		Args:  tableAndKeyArgs,
		Long: "Add a row, or change some of its cells. Other cells keep their values.\n" +
			"To clear a cell, give COLUMN= with no value.",
		Example: "  weir table set customers k-7f3a9c tenant=acme plan=pro rate:chat-user=90/min",
	}
	cmd.Flags().StringVar(&edit.Reason, "reason", "", "`why` you are doing this, for the audit log")
	return a.withAdmin(cmd, func(s *invocation) error {
		edit.Set = []policy.Row{{Key: s.args[1], Cells: map[string]string{}}}
		setCell := func(column, text string) { edit.Set[0].Cells[column] = text }
		if err := parsePairs(s.args[2:], "a cell like plan=pro", setCell); err != nil {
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
		Args:    tableAndKeyArgs,
	}
	cmd.Flags().StringVar(&edit.Reason, "reason", "", "`why` you are doing this, for the audit log")
	return a.withAdmin(cmd, func(s *invocation) error {
		edit.Remove = s.args[1:]
		return s.showEdited(post[control.Edited](s, s.tablePath("rows"), edit))
	})
}

// openInput opens a file, or returns standard input for the path "-".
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
		Short:   "Import rows from a CSV file; if any row is invalid, nothing is imported",
		Args:    exactArgs("a table", "a CSV file, or -"),
		Example: "  weir table import customers customers.csv --replace",
	}
	cmd.Flags().BoolVar(&replace, "replace", false, "also remove the rows that are not in the file")
	cmd.Flags().StringVar(&reason, "reason", "", "`why` you are doing this, for the audit log")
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
		Args:    exactArgs("a table", "a row's key"),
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
				rows := rowsOf(list["tables"], func(t control.Table) []any { return []any{t.Name, t.Rows} })
				s.table("no tables", "TABLE\tROWS", rows)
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
