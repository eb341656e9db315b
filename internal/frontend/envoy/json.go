package envoy

import (
	"context"
	"fmt"
	"net/http"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/weirhq/weir/internal/limit/decision"
)

// DecideJSON serves the /json route. It decides a RateLimitRequest in protobuf JSON, and returns
// the HTTP status, 200 or 429, with the RateLimitResponse in JSON. It blocks on the store. Its
// errors are the engine's, such as decision.InvalidError, and not gRPC statuses.
func (s *Service) DecideJSON(ctx context.Context, body []byte) (code int, encoded []byte, err error) {
	var request rls.RateLimitRequest
	if err := protojson.Unmarshal(body, &request); err != nil {
		return 0, nil, decision.InvalidError{Cause: fmt.Errorf("the body is not a RateLimitRequest: %.300w", err)}
	}
	response, err := s.serve(ctx, &request)
	if err != nil {
		return 0, nil, err
	}
	code = http.StatusOK
	if response.OverallCode == rls.RateLimitResponse_OVER_LIMIT {
		code = http.StatusTooManyRequests
	}
	encoded, err = protojson.Marshal(response)
	return code, encoded, err
}
