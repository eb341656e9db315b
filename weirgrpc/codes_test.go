package weirgrpc

import (
	"net/http"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/testenv"
)

func TestARequestThatIsTooLargeIsAnInvalidArgument(t *testing.T) {
	err := decision.InvalidError{Cause: httperr.New(http.StatusRequestEntityTooLarge, "it is too large")}
	testenv.Equal(t, "the code", status.Code(errorStatus(err)), codes.InvalidArgument)
}
