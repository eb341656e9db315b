package envoy

import (
	"context"
	"fmt"
	"net/http"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/weirhq/weir/internal/limit/engine"
)

// AnswerJSON is the protocol as /json has it, with the HTTP status. Its errors
// are those of the engine.
func (s *Service) AnswerJSON(ctx context.Context, body []byte) (code int, answer []byte, err error) {
	var request rls.RateLimitRequest
	if err := protojson.Unmarshal(body, &request); err != nil {
		return 0, nil, engine.InvalidError{Cause: fmt.Errorf("the body is not a RateLimitRequest: %.300w", err)}
	}
	response, err := s.serve(ctx, &request)
	if err != nil {
		return 0, nil, err
	}
	code = http.StatusOK
	if response.OverallCode == rls.RateLimitResponse_OVER_LIMIT {
		code = http.StatusTooManyRequests
	}
	answer, err = protojson.Marshal(response)
	return code, answer, err
}
