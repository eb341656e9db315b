package policy

import (
	_ "embed" // for the starter policy and the schema
)

//go:embed starter.yaml
var starter string

//go:embed policy.schema.json
var schema string

// Schema returns the JSON Schema of a policy file, for editors.
func Schema() []byte { return []byte(schema) }

// Starter returns the text of the policy that a new user begins with.
func Starter() []byte { return []byte(starter) }
