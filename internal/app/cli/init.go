package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/limit/policy"
)

func (a *app) initCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "init [FILE]",
		Short: "Write a starter policy with comments",
		Long: "Write a starter policy with comments to FILE, by default weir.yaml.\n" +
			"If FILE is -, print the policy. An existing file is never overwritten.",
		Example: "  weir init && weir validate weir.yaml",
		Args:    cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			path := "weir.yaml"
			if len(args) > 0 {
				path = args[0]
			}
			out := cmd.OutOrStdout()
			if path == "-" {
				_, err := out.Write(policy.Starter())
				return err
			}
			if err := createNewFile(path, policy.Starter()); err != nil {
				return err
			}
			if a.json {
				return printJSON(out, map[string]string{"file": path})
			}
			_, err := fmt.Fprintf(
				out,
				"Wrote %s. Edit it, and then run:\n  weir validate %[1]s\n  weir serve --policy %[1]s\n",
				path,
			)
			return err
		},
	}
}

// createNewFile writes a file, and fails if the file exists already.
func createNewFile(path string, content []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("%s already exists; name another file, or remove it", path)
	}
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	return errors.Join(err, file.Close())
}
