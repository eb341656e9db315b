// Package cli is the weir command.
package cli

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/weirhq/weir/internal/base/buildinfo"
)

// Exit codes.
const (
	exitRefused = 1
	exitUsage   = 2
)

// errReported fails a command that has already said why.
var errReported = errors.New("reported")

// usageError is a fault in how a command was called.
type usageError struct{ error }

// app is what all commands share.
type app struct {
	json bool
	// started tells a command's own errors from those of its arguments.
	started bool
}

// Commands is the tree of them, for the test that holds every command and flag.
func Commands() *cobra.Command { return new(app).rootCommand() }

func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "weir",
		Short: "Weir is a distributed rate limiter",
		Long: "Weir is a distributed rate limiter.\n\n" +
			"Every flag but --all, --replace and --self-approve is also an environment variable: --data-dir is WEIR_DATA_DIR.\n" +
			"The exit code is 0 for success, 1 for a refusal or an invalid file, and 2 for bad usage.",
		Example:       "  weir demo\n  weir init\n  weir serve --policy weir.yaml\n  weir check user=alice",
		Version:       buildinfo.Name(),
		SilenceErrors: true,
		SilenceUsage:  true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			err := cmp.Or(readEnvironment(cmd.Flags()), cmd.ValidateRequiredFlags())
			a.started = err == nil
			return err
		},
	}
	root.PersistentFlags().BoolVar(&a.json, "json", false, "print JSON")
	for _, group := range []struct {
		title    string
		commands []*cobra.Command
	}{
		{"Run", []*cobra.Command{a.demoCommand(), a.serveCommand()}},
		{"Write a policy, and try it", []*cobra.Command{a.initCommand(), a.suggestCommand(), a.validateCommand(), a.replayCommand(), a.drillCommand(), schemaCommand()}},
		{"Change limits", []*cobra.Command{a.policyCommand(), a.exemptCommand(), a.tableCommand(), a.resetCommand()}},
		{"See what happens", []*cobra.Command{a.checkCommand(), a.statusCommand(), a.explainCommand(), a.denialCommand(), a.reportCommand(), a.usageCommand(), a.auditCommand()}},
		{"Operate", []*cobra.Command{a.gatewayCommand(), a.queueCommand(), a.tokenCommand(), a.backupCommand(), a.restoreCommand()}},
	} {
		root.AddGroup(&cobra.Group{ID: group.title, Title: group.title + ":"})
		for _, cmd := range group.commands {
			cmd.GroupID = group.title
			root.AddCommand(cmd)
		}
	}
	root.AddCommand(a.versionCommand())
	addCompletions(root)
	root.InitDefaultCompletionCmd()
	if completion, _, err := root.Find([]string{"completion"}); err == nil {
		completion.RunE = showHelp // so that a misspelled shell is refused, and no help is saved as a script
	}
	return root
}

// Main runs the command line, and returns the exit code.
func Main() int {
	a := &app{}
	cmd, err := a.rootCommand().ExecuteC()
	switch {
	case err == nil:
		return 0
	case errors.Is(err, errReported):
		return exitRefused
	case !a.started || errors.As(err, new(usageError)):
		a.complain(err, fmt.Sprintf("Run '%s --help' for usage.\n", cmd.CommandPath()))
		return exitUsage
	}
	a.complain(err, "")
	return exitRefused
}

func (a *app) complain(err error, advice string) {
	fmt.Fprintf(os.Stderr, "weir: %v\n%s", err, advice)
	if a.json {
		_ = printJSON(os.Stdout, map[string]string{"error": err.Error()}) // it is on stderr too
	}
}

func printJSON(w io.Writer, value any) error {
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

func isTerminal(file *os.File) bool { return term.IsTerminal(int(file.Fd())) }
