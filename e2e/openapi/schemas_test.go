// Package openapi holds the HTTP APIs to their specifications: bodies and statuses to the OpenAPI
// document, and the quota headers to the grammar of structured fields.
package openapi

import "github.com/getkin/kin-openapi/openapi3"

const jsonType = "application/json"

// closeObjects changes the schema so that an undocumented field fails validation.
func closeObjects(schema *openapi3.SchemaRef) {
	if schema == nil {
		return
	}
	for _, property := range schema.Value.Properties {
		schema.Value.WithoutAdditionalProperties()
		closeObjects(property)
	}
	closeObjects(schema.Value.Items)
}
