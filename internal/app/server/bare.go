//go:build bare

package server

// hasTelemetry says whether the node records metrics, hot keys and traces. Only the benchmark that
// measures their cost turns it off, with the build tag "bare".
const hasTelemetry = false
