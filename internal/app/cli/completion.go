package cli

import (
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// addCompletions offers a flag's fixed values, and offers files only where a file or a folder belongs.
func addCompletions(cmd *cobra.Command) {
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		switch kind, _ := pflag.UnquoteUsage(f); {
		case strings.Contains(f.Value.Type(), "|"):
			cobra.CheckErr(
				cmd.RegisterFlagCompletionFunc(
					f.Name,
					cobra.FixedCompletions(strings.Split(f.Value.Type(), "|"), cobra.ShellCompDirectiveNoFileComp),
				),
			)
		case kind == "folder":
			cobra.CheckErr(cmd.MarkFlagDirname(f.Name))
		case kind != "" && kind != "file" && kind != "path" && kind != "program":
			cobra.CheckErr(cmd.RegisterFlagCompletionFunc(f.Name, cobra.NoFileCompletions))
		}
	})
	if !strings.Contains(cmd.Use, "FILE") && !strings.Contains(cmd.Use, "LOG") {
		cmd.ValidArgsFunction = cobra.NoFileCompletions
	}
	for _, inner := range cmd.Commands() {
		addCompletions(inner)
	}
}
