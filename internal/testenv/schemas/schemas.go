// Package schemas is for tests that hold answers to the OpenAPI document.
package schemas

import "github.com/getkin/kin-openapi/openapi3"

// CloseObjects makes an undocumented field a failure.
func CloseObjects(schema *openapi3.SchemaRef) {
	if schema == nil {
		return
	}
	for _, property := range schema.Value.Properties {
		schema.Value.WithoutAdditionalProperties()
		CloseObjects(property)
	}
	CloseObjects(schema.Value.Items)
}
