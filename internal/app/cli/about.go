package cli

import (
	"fmt"
	"runtime"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/base/buildinfo"
	"github.com/weirhq/weir/internal/limit/policy"
)

func (a *app) versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print the release of Weir",
		Example: "  weir version --json",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			platform := runtime.GOOS + "/" + runtime.GOARCH
			if a.json {
				info := map[string]string{"release": buildinfo.Name(), "go": runtime.Version(), "platform": platform}
				return printJSON(cmd.OutOrStdout(), info)
			}
			_, err := fmt.Fprintf(cmd.OutOrStdout(), "weir %s (%s, %s)\n",
				buildinfo.Name(), runtime.Version(), platform)
			return err
		},
	}
}

func schemaCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "schema",
		Short: "Print the JSON Schema of a policy, for an editor",
		Args:  cobra.NoArgs,
		Long: "Print the JSON Schema of a policy file.\n" +
			"An editor that uses yaml-language-server finds the schema if the policy starts with this line:\n" +
			"  # yaml-language-server: $schema=policy.schema.json",
		Example: "  weir schema > policy.schema.json",
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := cmd.OutOrStdout().Write(policy.Schema())
			return err
		},
	}
}
