package weir

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Policy is a set of limits. Limiters may share one.
type Policy struct{ compiled *policy.Policy }

// ParsePolicy reads a policy in YAML or JSON, and any files that it names, relative
// to the working directory. Its error lists every fault, each with its line and a suggestion.
func ParsePolicy(source []byte) (*Policy, error) { return parsed(policy.ParseIn("", source)) }

// LoadPolicy is [ParsePolicy] for a file, to whose folder other files are relative.
func LoadPolicy(path string) (*Policy, error) { return parsed(policy.Load(path)) }

func parsed(compiled *policy.Policy, err error) (*Policy, error) {
	if err != nil {
		return nil, fmt.Errorf("weir: invalid policy:\n%w", err)
	}
	return &Policy{compiled}, nil
}

// OneLimit is a policy of one limit, with a rate such as "60/min", and a counter
// for each combination of the per attributes.
func OneLimit(name, rate string, per ...string) (*Policy, error) {
	source, err := json.Marshal(map[string]any{
		"baseline": "none",
		"limits":   map[string]any{"name": name, "rate": rate, "per": append([]string{}, per...)},
	})
	if err != nil {
		return nil, err
	}
	compiled, err := policy.Parse(source)
	if problems, ok := errors.AsType[yamlfile.Problems](err); ok {
		return nil, fmt.Errorf("weir: %s; %s", problems[0].Message, problems[0].Suggestion)
	}
	return &Policy{compiled}, err
}

func (p *Policy) check() error {
	if p == nil || p.compiled == nil {
		return errors.New("weir: a policy is required; make one with ParsePolicy or OneLimit")
	}
	return nil
}
