//go:build !bare

package server

const hasTelemetry = true
