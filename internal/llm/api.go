// Package llm knows the APIs of OpenAI and Anthropic: what a call may cost, what it did cost, and how they refuse one.
package llm

import "strings"

// API is a kind of call that can be metered.
type API uint8

// The kinds.
const (
	Unknown API = iota
	Chat
	Completions
	Embeddings
	Responses
	Messages
	// Compact is the compaction of a conversation of Responses.
	Compact
)

// APIOf goes by the end of an escaped path, since servers differ in what comes before.
func APIOf(path string) API {
	// A server could cut the path at one of these, and serve another endpoint.
	if strings.ContainsAny(path, `%;\`) {
		return Unknown
	}
	path = strings.TrimSuffix(path, "/")
	switch {
	case strings.HasSuffix(path, "/chat/completions"):
		return Chat
	case strings.HasSuffix(path, "/completions"):
		return Completions
	case strings.HasSuffix(path, "/embeddings"):
		return Embeddings
	case strings.HasSuffix(path, "/responses"):
		return Responses
	case strings.HasSuffix(path, "/responses/compact"):
		return Compact
	case strings.HasSuffix(path, "/v1/messages"):
		return Messages
	}
	return Unknown
}

// The attributes that the gateway gives a call.
const (
	ModelAttribute    = "model"
	UpstreamAttribute = "upstream"
)

// Deployment is the model that a path of Azure OpenAI names, which overrules the body's.
func Deployment(path string) string {
	_, rest, _ := strings.Cut(path, "/deployments/")
	name, _, _ := strings.Cut(rest, "/")
	return name
}
