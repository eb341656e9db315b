package envoy

import (
	"slices"

	core "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/types/known/durationpb"
)

// responseSpace holds a response and all that it points to, so that one response after another can
// be built without allocating.
type responseSpace struct {
	rls.RateLimitResponse
	statuses []descriptorStatus
	headers  []*core.HeaderValue
}

// descriptorStatus holds a descriptor's status and the messages that it may point to.
type descriptorStatus struct {
	status rls.RateLimitResponse_DescriptorStatus
	limit  rls.RateLimitResponse_RateLimit
	reset  durationpb.Duration
}

// begin empties the response, and returns that many empty statuses for the caller to add to it.
func (r *responseSpace) begin(statuses int) []descriptorStatus {
	r.RateLimitResponse = rls.RateLimitResponse{Statuses: r.Statuses[:0]}
	r.statuses = slices.Grow(r.statuses[:0], statuses)[:statuses]
	clear(r.statuses)
	return r.statuses
}

// addHeader adds a header for Envoy to send to the end user.
func (r *responseSpace) addHeader(name, value string) {
	n := len(r.ResponseHeadersToAdd)
	if n == len(r.headers) {
		r.headers = append(r.headers, new(core.HeaderValue))
	}
	r.headers[n].Key = name
	r.headers[n].Value = value
	r.ResponseHeadersToAdd = r.headers[:n+1]
}
