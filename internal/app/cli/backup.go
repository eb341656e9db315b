package cli

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/base/atomicfile"
	"github.com/weirhq/weir/internal/control"
)

func (a *app) backupCommand() *cobra.Command {
	return a.withAdmin(&cobra.Command{
		Use:   "backup FILE",
		Short: "Save a running control plane's versions, exemptions, tables, tokens and audit log",
		Args:  exactArgs("the file to write"),
		Long: "Save a running control plane's versions, exemptions, tables, tokens and audit log.\n" +
			"The backup shows one instant, and has no counters. FILE is replaced only once the backup is complete.",
		Example: "  weir backup weir.backup",
	}, func(s *invocation) error {
		path := s.args[0]
		if err := checkReplaceable(path); err != nil {
			return err
		}
		err := atomicfile.Place(path, os.Rename, func(w io.Writer) error {
			checkAndSave := func(r io.Reader) error { return control.CheckBackup(io.TeeReader(r, w)) }
			return s.Stream(s.ctx, http.MethodGet, "/v1/backup", nil, 0, checkAndSave)
		})
		return s.show(map[string]string{"file": path}, err, func() { s.say("wrote %s", path) })
	})
}

// checkReplaceable returns an error if path holds something other than a backup, such as the
// policy. A missing or empty file may be replaced.
func checkReplaceable(path string) error {
	info, err := os.Stat(path)
	if err != nil || info.Mode().IsRegular() && info.Size() == 0 {
		return nil
	}
	if info.Mode().IsRegular() {
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close()
		start, _ := bufio.NewReader(file).Peek(len(control.BackupStart))
		if string(start) == control.BackupStart {
			return nil
		}
	}
	return fmt.Errorf("%s exists and is not a backup; name another file", path)
}

func (a *app) restoreCommand() *cobra.Command {
	var options control.Options
	var revoke []string
	cmd := &cobra.Command{
		Use:   "restore FILE",
		Short: "Fill a new database from a backup, before a node starts on it",
		Args:  exactArgs("a backup"),
		Long: "Fill a new database from a backup, before a node starts on it. It restores everything or nothing.\n" +
			"A backup of SQLite can be restored into PostgreSQL, and the other way round.\n" +
			"It lists the restored tokens, since a token that was revoked after the backup is valid again.",
		Example: "  weir restore weir.backup --data-dir ./weir-data\n" +
			"  weir restore weir.backup --database postgres://weir@db/weir",
		RunE: func(cmd *cobra.Command, args []string) error {
			file, err := os.Open(args[0])
			if err != nil {
				return err
			}
			defer file.Close()
			done, err := control.Restore(cmd.Context(), options, file, revoke...)
			s := &invocation{out: cmd.OutOrStdout(), json: a.json}
			return s.show(done, err, func() {
				s.say("restored: version %d is enforced, and the audit log has %d entries",
					done.Version, done.AuditEntries)
				s.printRestoredTokens(done.Tokens)
			})
		},
	}
	cmd.Flags().StringVar(&options.DataDir, "data-dir", defaultDataDir,
		"the data `folder` in which to create the SQLite database")
	cmd.Flags().StringVar(&options.Database, "database", "", databaseUsage)
	cmd.Flags().StringSliceVar(&revoke, "revoke", nil,
		"revoke the token with this `name` as part of the restore; repeat it for several")
	return cmd
}

func (s *invocation) printRestoredTokens(tokens []control.Token) {
	if len(tokens) == 0 {
		s.say("it has no valid token")
		return
	}
	s.say("these tokens are valid, even if they were revoked after the backup was taken:")
	for _, k := range tokens {
		s.say("  %s (%s), made by %s on %s",
			oneLine(k.Name), oneLine(string(k.Role)), oneLine(k.CreatedBy), k.CreatedAt.Format(time.DateOnly))
	}
	s.say("revoke any such token with `weir token revoke NAME`")
}
