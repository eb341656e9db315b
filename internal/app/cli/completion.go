package cli

import (
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// addCompletions sets up shell completion for cmd and its subcommands. A flag with fixed values
// offers those values, and file names are offered only where a file or a folder belongs.
func addCompletions(cmd *cobra.Command) {
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		kind, _ := pflag.UnquoteUsage(f) // This is the word in backquotes in the flag's help, or its type.
		switch {
		case strings.Contains(f.Value.Type(), "|"):
			choices := cobra.FixedCompletions(strings.Split(f.Value.Type(), "|"), cobra.ShellCompDirectiveNoFileComp)
			cobra.CheckErr(cmd.RegisterFlagCompletionFunc(f.Name, choices))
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
