package proxy

import (
	"context"
	"net/http"
	"time"

	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/gateway/routing"
)

// Forward is the last step of every fetch chain. It is safe for concurrent use.
type Forward struct{}

// Fetch calls the route's origin, and returns its response whatever the status.
func (Forward) Fetch(ctx context.Context, r *pipeline.Request) (*http.Response, error) {
	call := r.Out
	call.Deadline = time.Now().Add(r.Route.OriginTime)
	life, responded := r.CallLife(ctx)
	defer responded()
	response, err := r.Route.CallOrigin(ctx, life, &call)
	if err != nil {
		return nil, err
	}
	r.Source = routing.FromOrigin
	return response, nil
}
