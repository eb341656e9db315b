package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/frontend/envoyconfig"
	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/limit/policy"
)

// validation is the result of `weir validate`, as --json prints it.
type validation struct {
	File     string            `json:"file"`
	Valid    bool              `json:"valid"`
	Errors   yamlfile.Problems `json:"errors"`
	Warnings yamlfile.Problems `json:"warnings"`
	Limits   []policy.Summary  `json:"limits"`
	Routes   []config.Summary  `json:"routes,omitempty"`
}

func (a *app) validateCommand() *cobra.Command {
	var against string
	cmd := &cobra.Command{
		Use:     "validate FILE",
		Short:   "Check a policy, a gateway file or an Envoy rate limit file, and describe what it does",
		Example: "  weir validate weir.yaml\n  weir validate gateway.yaml --policy weir.yaml",
		Args:    exactArgs("a policy file"),
		RunE: func(cmd *cobra.Command, args []string) error {
			v, err := validate(cmd.Context(), args[0], against)
			switch {
			case err != nil:
			case a.json:
				err = printJSON(cmd.OutOrStdout(), v)
			default:
				v.print(cmd.OutOrStdout(), cmd.ErrOrStderr())
			}
			if err == nil && !v.Valid {
				return errReported
			}
			return err
		},
	}
	cmd.Flags().StringVar(&against, "policy", "",
		"for a gateway file, also check that this policy `file` verifies what the routes require")
	return cmd
}

// validate checks the file at path, of whichever kind it is. For a gateway file, against may name a
// policy to check it with. The file's mistakes are a part of the result, and not an error.
func validate(ctx context.Context, path, against string) (validation, error) {
	v := validation{File: path, Errors: yamlfile.Problems{}, Warnings: yamlfile.Problems{}, Limits: []policy.Summary{}}
	source, err := yamlfile.ReadFile(path)
	if err != nil {
		return v, err
	}
	switch {
	case envoyconfig.Recognise(source):
		err = v.readEnvoyFile(source)
	case config.Recognise(source):
		err = v.readGateway(ctx, source, against)
	default:
		err = v.readPolicy(source)
	}
	v.Valid = err == nil
	if errors.As(err, &v.Errors) {
		return v, nil
	}
	return v, err
}

func (v *validation) readPolicy(source []byte) error {
	p, err := policy.ParseIn(filepath.Dir(v.File), source)
	if err == nil {
		v.Warnings = append(v.Warnings, p.Warnings...)
		v.Limits = p.Summaries(time.Now())
	}
	return err
}

func (v *validation) readGateway(ctx context.Context, source []byte, against string) error {
	config, err := config.Parse(filepath.Dir(v.File), source)
	if err != nil {
		return err
	}
	v.Warnings = append(v.Warnings, config.Warnings...)
	v.Warnings = append(v.Warnings, config.CheckIDs(ctx)...)
	v.Routes = config.Summaries()
	if against == "" {
		return nil
	}
	source, err = yamlfile.ReadFile(against)
	if err != nil {
		return err
	}
	p, err := policy.ParseIn(filepath.Dir(against), source, config.UsedAttributes()...)
	if err != nil {
		// The error is not wrapped, since its line numbers would then pass for the gateway file's.
		return fmt.Errorf("%s is not a valid policy:\n%s", against, err.Error())
	}
	warnings, err := config.CheckAgainst(p)
	v.Warnings = append(v.Warnings, warnings...)
	return err
}

func (v *validation) readEnvoyFile(source []byte) error {
	config, _ := envoyconfig.Parse(nil, false)
	warnings, err := config.Add(source, false)
	if err == nil {
		v.Warnings = append(v.Warnings, warnings...)
		v.Limits = append(v.Limits, config.Summaries()...)
	}
	return err
}

func printErrors(out io.Writer, file string, problems yamlfile.Problems) {
	for _, problem := range problems {
		fmt.Fprintf(out, "%s:%d:%d: error: %s\n    %s\n",
			file, problem.Line, problem.Column, problem.Message, problem.Suggestion)
	}
	fmt.Fprintf(out, "%s is not valid.\n", file)
}

func (v *validation) print(out, faults io.Writer) {
	if !v.Valid {
		printErrors(faults, v.File, v.Errors)
		return
	}
	for _, l := range v.Limits {
		fmt.Fprintf(out, "%s (%s)\n  applies to %s\n  %s\n", l.Name, l.Algorithm, l.AppliesTo, l.WorstCase)
		for _, note := range l.Notes {
			fmt.Fprintf(out, "  %s\n", note)
		}
		fmt.Fprintln(out)
	}
	for _, r := range v.Routes {
		fmt.Fprintf(out, "%s (to %s)\n  %s\n\n", r.Name, r.Upstream, strings.Join(r.Notes, "\n  "))
	}
	for _, problem := range v.Warnings {
		fmt.Fprintf(out, "%s:%d:%d: warning: %s\n    %s\n",
			v.File, problem.Line, problem.Column, problem.Message, problem.Suggestion)
	}
	fmt.Fprintf(out, "%s is valid.\n", v.File)
}
