package weir

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Policy is a parsed and validated set of limits. Create one with [OneLimit], [ParsePolicy] or
// [LoadPolicy]. Several limiters may share a Policy.
type Policy struct{ compiled *policy.Policy }

// ParsePolicy parses a policy written in YAML or JSON. It also reads any files that the policy
// names, relative to the working directory. The error lists every problem found, each with its line
// and a suggested fix.
func ParsePolicy(source []byte) (*Policy, error) { return newPolicy(policy.ParseIn("", source)) }

// LoadPolicy reads and parses the policy file at path. It is like [ParsePolicy], except that the
// files which the policy names are relative to the policy file's directory.
func LoadPolicy(path string) (*Policy, error) { return newPolicy(policy.Load(path)) }

// newPolicy converts the result of the internal parser to the result of ParsePolicy.
func newPolicy(compiled *policy.Policy, err error) (*Policy, error) {
	if err != nil {
		return nil, fmt.Errorf("weir: invalid policy:\n%w", err)
	}
	return &Policy{compiled}, nil
}

// OneLimit returns a policy that has a single limit, with the given name and a rate such as
// "60/min". The limit keeps a counter for each combination of values of the per attributes, or one
// counter for all requests if there are none. OneLimit returns an error if an argument is invalid.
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

// check returns an error if p is nil or the zero Policy.
func (p *Policy) check() error {
	if p == nil || p.compiled == nil {
		return errors.New("weir: a policy is required; make one with ParsePolicy or OneLimit")
	}
	return nil
}
