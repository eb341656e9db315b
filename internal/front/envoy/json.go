package envoy

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/weirhq/weir/internal/engine"
)

// AnswerJSON is the protocol as /json has it, with the HTTP status. Its errors
// are those of the engine.
func (s *Service) AnswerJSON(ctx context.Context, body []byte) (code int, answer []byte, err error) {
	var request rls.RateLimitRequest
	if err := protojson.Unmarshal(body, &request); err != nil {
		return 0, nil, engine.InvalidError{Cause: fmt.Errorf("the body is not a RateLimitRequest: %.300w", err)}
	}
	response, err := s.ShouldRateLimit(ctx, &request)
	switch refusal := status.Convert(err); refusal.Code() {
	case codes.OK:
	case codes.InvalidArgument:
		return 0, nil, engine.InvalidError{Cause: errors.New(refusal.Message())}
	case codes.Unavailable:
		return 0, nil, engine.ErrStoreUnavailable
	default:
		return 0, nil, err
	}
	if code = http.StatusOK; response.OverallCode == rls.RateLimitResponse_OVER_LIMIT {
		code = http.StatusTooManyRequests
	}
	answer, err = protojson.Marshal(response)
	return code, answer, err
}
