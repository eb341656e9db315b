//go:build bare

package server

// Only the benchmark of its cost builds a node that records nothing.
const hasTelemetry = false
