package cli

import (
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/envoyconfig"
	"github.com/weirhq/weir/internal/policy"
	"github.com/weirhq/weir/internal/yamlfile"
)

type validation struct {
	File     string            `json:"file"`
	Valid    bool              `json:"valid"`
	Errors   yamlfile.Problems `json:"errors"`
	Warnings yamlfile.Problems `json:"warnings"`
	Limits   []policy.Summary  `json:"limits"`
}

func (a *app) validateCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "validate FILE",
		Short:   "Check a policy or an Envoy rate limit file, and say each limit's worst case in words",
		Example: "  weir validate weir.yaml",
		Args:    exactly("a policy file"),
		RunE: func(cmd *cobra.Command, args []string) error {
			v, err := validate(args[0])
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
}

func validate(path string) (validation, error) {
	v := validation{File: path, Errors: yamlfile.Problems{}, Warnings: yamlfile.Problems{}, Limits: []policy.Summary{}}
	source, err := yamlfile.ReadFile(path)
	if err != nil {
		return v, err
	}
	if envoyconfig.Recognise(source) {
		err = v.readEnvoyFile(source)
	} else {
		err = v.readPolicy(source)
	}
	if v.Valid = err == nil; errors.As(err, &v.Errors) {
		return v, nil
	}
	return v, err
}

func (v *validation) readPolicy(source []byte) error {
	p, err := policy.ParseIn(filepath.Dir(v.File), source)
	if err == nil {
		v.Warnings, v.Limits = append(v.Warnings, p.Warnings...), p.Summaries(time.Now())
	}
	return err
}

func (v *validation) readEnvoyFile(source []byte) error {
	config, _ := envoyconfig.Parse(nil, false)
	warnings, err := config.Add(source, false)
	if err == nil {
		v.Warnings, v.Limits = append(v.Warnings, warnings...), append(v.Limits, config.Summaries()...)
	}
	return err
}

func printErrors(out io.Writer, file string, problems yamlfile.Problems) {
	for _, problem := range problems {
		fmt.Fprintf(out, "%s:%d:%d: error: %s\n    %s\n", file, problem.Line, problem.Column, problem.Message, problem.Suggestion)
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
	for _, problem := range v.Warnings {
		fmt.Fprintf(out, "%s:%d:%d: warning: %s\n    %s\n", v.File, problem.Line, problem.Column, problem.Message, problem.Suggestion)
	}
	fmt.Fprintf(out, "%s is valid.\n", v.File)
}
