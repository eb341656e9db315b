package decision

import (
	"crypto/sha256"
	"fmt"
	"strings"
)

// maxLabelSize is the longest label, in bytes. It keeps tickets and reports small.
const maxLabelSize = 128

// Labels are the dimensions by which reports group requests.
type Labels struct {
	// Version is the number of the policy version that decided.
	Version int64 `json:"version"`
	// Canary is the version that was in canary, whether or not it decided, or 0 if there was none.
	Canary int64 `json:"canary,omitempty"`
	// Tenant and Route are the request's attributes of those names, shortened by AsLabel.
	Tenant string `json:"tenant,omitempty"`
	Route  string `json:"route,omitempty"`
}

// Clone returns labels that share no memory with the engine's call, and so stay valid after that
// call is reused.
func (l Labels) Clone() Labels {
	return Labels{l.Version, l.Canary, strings.Clone(l.Tenant), strings.Clone(l.Route)}
}

// AsLabel returns a text of up to 128 bytes as it is. It cuts a longer text short, and appends a
// digest so that different texts still give different labels.
func AsLabel(text string) string {
	if len(text) <= maxLabelSize {
		return text
	}
	return fmt.Sprintf("%s…%.6x", strings.ToValidUTF8(text[:maxLabelSize-16], ""), sha256.Sum256([]byte(text)))
}
