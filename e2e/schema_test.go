package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"go.yaml.in/yaml/v4"

	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/testenv"
)

// schemaFault is what an editor would say of a policy.
func schemaFault(t *testing.T, source string) error {
	t.Helper()
	compiler := jsonschema.NewCompiler()
	testenv.Equal(t, "the schema", compiler.AddResource("policy.json", must(jsonschema.UnmarshalJSON(bytes.NewReader(policy.Schema())))(t)), nil)
	var tree any
	testenv.Equal(t, source, yaml.Unmarshal([]byte(source), &tree), nil)
	return must(compiler.Compile("policy.json"))(t).Validate(must(jsonschema.UnmarshalJSON(bytes.NewReader(must(json.Marshal(tree))(t))))(t))
}

func TestSchemaHasTheParsersKeys(t *testing.T) {
	t.Parallel()
	type object struct{ Properties map[string]any }
	var schema struct {
		object
		Definitions map[string]object
	}
	testenv.Equal(t, "reading", json.Unmarshal(must(command(t, "", "schema").Output())(t), &schema), nil)
	schema.Definitions["top"], schema.Definitions["limit"] = schema.object, schema.Definitions["counting"]
	for kind, file := range policyMaps {
		if kind != "baseline" {
			testenv.Equal(t, kind, fmt.Sprint(slices.Sorted(maps.Keys(schema.Definitions[kind].Properties))), fmt.Sprint(keysOf(t, parsePolicy, file)))
		}
	}
}

func TestSchemaAgreesWithTheParser(t *testing.T) {
	t.Parallel()
	for _, source := range []string{
		string(policy.Starter()), strings.NewReplacer("  # - ", "  - ", "  #   ", "    ").Replace(string(policy.Starter())), "baseline: none", "limits: []",
		"limits: {name: 7, rate: 60 / Minute, per: user, burst: 1k}", "limits: {name: a, rate: 5 per hour, emergency_rate: 1/h}", "limits: {name: a, concurrency: 3, emergency_rate: 1}",
		"", "limit: []", "limits: [{rate: 1/s}]", "limits: [{name: a}]", "limits: [{name: a, rate: 60}]", "limits: [{name: a, rate: 1/s, concurrency: 1}]", "limits: [{name: a, rate: 1/s, brust: 1}]",
		"limits: [{name: a, rate: 1/s, algorithm: fifo}]", "baseline: {name: a, rate: 1/s}", "{limits: [], exemptions: [{name: all}]}", "{limits: [], ipv6_prefix: 200}", "{limits: [], jwt: {issuer: i}}",
	} {
		if parsed, fault := parsePolicy([]byte(source)), schemaFault(t, source); (parsed == nil) != (fault == nil) {
			t.Errorf("%s\nthe parser says %v\nthe schema says %v", source, parsed, fault)
		}
	}
}
