package cli

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/weirhq/weir/internal/limit/policy"
)

const defaultDataDir = "./weir-data"

// commandLineOnly lists the flags that are never read from the environment. They widen a command,
// turn it into a dry run or bypass a review, which a variable left over in a shell must not do.
var commandLineOnly = []string{"acknowledge", "all", "dry-run", "replace", "self-approve", "help"}

// readEnvironment sets each flag that was not passed from its WEIR_ environment variable.
func readEnvironment(flags *pflag.FlagSet) (err error) {
	flags.VisitAll(func(f *pflag.Flag) {
		name := "WEIR_" + strings.ToUpper(strings.ReplaceAll(f.Name, "-", "_"))
		value := os.Getenv(name)
		if value != "" && !f.Changed && !slices.Contains(commandLineOnly, f.Name) {
			if failure := flags.Set(f.Name, value); failure != nil {
				err = errors.Join(err, fmt.Errorf("%s: %w", name, failure))
			}
		}
	})
	return err
}

// choice is a flag that takes one of a few fixed values.
type choice[T ~string] struct {
	value   *T
	choices []T
}

func oneOf[T ~string](value *T, choices ...T) choice[T] { return choice[T]{value, choices} }

func (c choice[T]) String() string { return string(*c.value) }

func (c choice[T]) Type() string {
	names := make([]string, len(c.choices))
	for i, name := range c.choices {
		names[i] = string(name)
	}
	return strings.Join(names, "|")
}

func (c choice[T]) Set(text string) error {
	*c.value = T(strings.ToLower(text))
	if !slices.Contains(c.choices, *c.value) {
		return fmt.Errorf("use one of %s", c.Type())
	}
	return nil
}

// atLeast returns a usage error if a flag's value is below least.
func atLeast[T int | time.Duration](flag string, value, least T) error {
	if value < least {
		return usageError{fmt.Errorf("--%s must be at least %v", flag, least)}
	}
	return nil
}

// policyAsFlag refuses all arguments, and points to --policy. People tend to pass a policy file as
// an argument, since `weir validate` takes it that way.
func policyAsFlag(cmd *cobra.Command, args []string) error {
	if len(args) > 0 {
		return fmt.Errorf("%s takes no argument; for a policy file, use --policy %q", cmd.Name(), args[0])
	}
	return nil
}

// spanFlag is a flag for a length of time in a policy's notation, such as 7d.
type spanFlag struct{ value *time.Duration }

func (s spanFlag) Type() string { return "duration" }

func (s spanFlag) String() string {
	if *s.value == 0 {
		return ""
	}
	return policy.SpanWords(*s.value)
}

func (s spanFlag) Set(text string) (err error) {
	*s.value, err = policy.ParseSpan(text)
	return err
}

// percentFlag is a flag that is written like 2.5% or 2.5. It stores that number divided by divisor,
// which is 100 to store a fraction, or 1 to store the percentage itself.
type percentFlag struct {
	value   *float64
	divisor float64
}

func (p percentFlag) Type() string { return "percentage" }
func (p percentFlag) String() string {
	if *p.value == 0 {
		return ""
	}
	return fmt.Sprint(*p.value*p.divisor, "%")
}

func (p percentFlag) Set(text string) error {
	n, err := strconv.ParseFloat(strings.TrimSpace(strings.TrimSuffix(strings.TrimSpace(text), "%")), 64)
	*p.value = n / p.divisor
	if err != nil || !(n >= 0 && n <= 100) {
		return errors.New("it is not a number from 0 to 100, like 2.5%")
	}
	return nil
}

// timeFlag is a flag that takes a time, or a length of time from now. A length counts into the
// future if sign is 1, and into the past if sign is -1.
type timeFlag struct {
	value *time.Time
	sign  int
}

func (t timeFlag) Type() string { return "time" }

func (t timeFlag) String() string { return "" }

func (t timeFlag) Set(text string) error {
	var ok bool
	*t.value, ok = policy.ParseInstant(strings.TrimSpace(text))
	if ok {
		return nil
	}
	span, err := policy.ParseSpan(text)
	if err != nil {
		return errors.New(policy.InstantAdvice + ", or as a length of time like 2h")
	}
	*t.value = time.Now().Add(time.Duration(t.sign) * span)
	return nil
}

// exactArgs requires one argument for each of the descriptions in names. Its error describes the
// first missing argument.
func exactArgs(names ...string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) < len(names) {
			return errors.New("name " + names[len(args)])
		}
		return cobra.MaximumNArgs(len(names))(cmd, args)
	}
}

// parseNumber parses a positive number that is written like 7, v7 or #7. The argument what, such as
// "a version", names the numbered thing in the error.
func parseNumber(what, text string) (int64, error) {
	n, err := strconv.ParseInt(strings.TrimLeft(text, "v#"), 10, 64)
	if err != nil || n < 1 {
		return 0, usageError{fmt.Errorf("%q is not the number of %s", text, what)}
	}
	return n, nil
}

func markRequired(cmd *cobra.Command, flags ...string) {
	for _, flag := range flags {
		cobra.CheckErr(cmd.MarkFlagRequired(flag))
	}
}

// parsePairs calls take for each NAME=VALUE argument. For an argument of any other form, it returns
// an error that shows example.
func parsePairs(args []string, example string, take func(name, value string)) error {
	for _, arg := range args {
		name, value, ok := strings.Cut(arg, "=")
		if !ok || name == "" {
			return usageError{fmt.Errorf("%q is not %s", arg, example)}
		}
		// Commands print a value with unusual characters in quotes, and people paste it back with
		// the quotes.
		if unquoted, err := strconv.Unquote(value); err == nil && value[0] == '"' {
			value = unquoted
		}
		take(name, value)
	}
	return nil
}

// wholeSeconds returns a duration in seconds, rounded up.
func wholeSeconds(d time.Duration) int64 { return int64((d + time.Second - 1) / time.Second) }
