// Package llm understands the APIs of OpenAI and Anthropic, and of servers compatible with them. It
// estimates what a call may cost, measures what it did cost, and writes errors in the providers'
// formats. It makes no network calls.
//
// The files divide by stage:
//
//   - Reading a request: api.go, request.go, prompt.go, tools.go and extras.go.
//   - Changing it before it is sent: caps.go and body.go.
//   - Reading the response: meter.go, stream.go, usage.go and secrets.go.
//   - Counting tokens: tokens.go, pieces.go and tally.go.
//   - Pricing a call: prices.go.
//   - Helpers: errors.go writes error responses, and walk.go walks JSON.
package llm

import "strings"

// API identifies a provider's endpoint whose calls can be metered.
type API uint8

// These are the APIs. Messages is Anthropic's, and the others are OpenAI's. Unknown stands for any
// endpoint that cannot be metered.
const (
	Unknown API = iota
	Chat
	Completions
	Embeddings
	Responses
	Messages
	// Compact is the endpoint of the Responses API that compacts a conversation.
	Compact
)

// APIOf returns the API that an escaped URL path belongs to, or Unknown. It looks only at the end
// of the path, since servers differ in what comes before.
func APIOf(path string) API {
	// A server could cut the path at one of these characters, and so serve another endpoint.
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

// These are the names of the attributes that the gateway adds to a call, for limits to match on.
const (
	ModelAttribute    = "model"
	UpstreamAttribute = "upstream"
)

// Deployment returns the deployment that an Azure OpenAI path names, or "" if it names none. The
// deployment overrides the model in the body.
func Deployment(path string) string {
	_, rest, _ := strings.Cut(path, "/deployments/")
	name, _, _ := strings.Cut(rest, "/")
	return name
}
