package envoy

import (
	"context"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/weirhq/weir/internal/base/authtoken"
	"github.com/weirhq/weir/internal/base/grpcserver"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// maxGroup is the most calls in a group. Smaller groups let the store start on the first calls
	// while the later ones are read.
	maxGroup = 64
	// fullGroupCharges is the number of charges at which a group takes no more calls. Even with the
	// charges that the store's layers add, the group then fits in one round trip.
	fullGroupCharges = 128
	// deadlineParts bounds how much of its time a call may lose to the earlier deadline of another
	// call in its group: one part in that many.
	deadlineParts = 8
	// maxPooledResponses is the most bytes of responses in a group that is kept for later calls.
	maxPooledResponses = 256 << 10
)

var (
	statusBadToken = status.New(codes.Unauthenticated, "the token in the weir-token metadata is missing or wrong")
	statusTooLate  = status.FromContextError(context.DeadlineExceeded)
)

// batchHandler serves the calls of ShouldRateLimit that arrive together, with the token check and
// tracing of ServerOptions. It is safe for concurrent use.
type batchHandler struct {
	*Service
	token     string
	joinTrace func(parent, state string) context.Context
	groups    sync.Pool
}

// group holds calls that go to the store in one round trip, and whose responses leave in one write.
// A call thus never waits for a server that only another call needs.
type group struct {
	route store.Route
	// earliest and latest are the range of the calls' deadlines, or zero if they have none.
	earliest, latest time.Time
	calls            []*grpcserver.Call
	exchanges        []exchange
	steps            []*store.Step
	// charges is the number of the steps' charges.
	charges int

	// request and response serve one call after another.
	request  decodedRequest
	response responseSpace
	// encoded has the calls' responses, end to end.
	encoded []byte
}

// handle implements grpcserver.BatchHandler. It responds at once to the calls that need no other
// server, and starts a goroutine for each group of the others.
func (h *batchHandler) handle(calls []*grpcserver.Call) {
	engine := h.options.Engine
	done := h.newGroup(store.Alone)
	var few [4]*group
	open := few[:0]
	now := time.Now()
	for _, call := range calls {
		x, isBegun := h.beginCall(call, now, &done.request)
		if x.step != nil && !engine.IsLocal() {
			open = h.addToGroup(open, call, &x)
			continue
		}
		if x.step != nil {
			engine.SendOne(context.Background(), x.step)
		}
		if isBegun {
			h.endCall(call, &x, done)
		}
		done.calls = append(done.calls, call)
	}
	for _, g := range open {
		go h.send(g)
	}
	h.respond(done)
}

// beginCall checks the call's deadline and token, decodes its request in space, and starts to decide
// it. If it refuses the call, it sets the call's status and reports false.
func (h *batchHandler) beginCall(
	call *grpcserver.Call,
	now time.Time,
	space *decodedRequest,
) (x exchange, isBegun bool) {
	// A store in memory and a lease would charge a call that no one waits for any more.
	if !call.Deadline.IsZero() && !now.Before(call.Deadline) {
		call.Status = statusTooLate
		return x, false
	}
	if h.token != "" {
		var one [1]string
		sent := call.AppendMetadata(one[:0], "weir-token")
		if len(sent) != 1 || !authtoken.Matches(sent[0], h.token) {
			call.Status = statusBadToken
			return x, false
		}
	}
	request, err := space.decode(call.Request)
	if err != nil {
		call.Status = status.Newf(codes.Internal, "the message is not a RateLimitRequest: %v", err)
		return x, false
	}
	return h.begin(request), true
}

// endCall sets the response or the status of a call whose step has been sent. The response is part of
// the group's memory.
func (h *batchHandler) endCall(call *grpcserver.Call, x *exchange, g *group) {
	response, err := h.end(h.traceOf(call), x, &g.response)
	if err == nil {
		from := len(g.encoded)
		g.encoded, err = appendResponse(g.encoded, response)
		call.Response = g.encoded[from:]
	}
	if err != nil {
		call.Status = statusOf(err)
	}
}

// traceOf returns a context with the caller's trace, if it has sent one and tracing is on.
func (h *batchHandler) traceOf(call *grpcserver.Call) context.Context {
	if h.joinTrace != nil {
		if parents := call.AppendMetadata(nil, "traceparent"); parents != nil {
			return h.joinTrace(parents[0], strings.Join(call.AppendMetadata(nil, "tracestate"), ","))
		}
	}
	return context.Background()
}

func (h *batchHandler) newGroup(route store.Route) *group {
	g, ok := h.groups.Get().(*group)
	if !ok {
		g = new(group)
	}
	g.route = route
	g.charges = 0
	return g
}

// addToGroup adds a call to one of the open groups or to a new group, and returns the groups that are
// open afterwards. It sends a group that can take no more calls.
func (h *batchHandler) addToGroup(open []*group, call *grpcserver.Call, x *exchange) []*group {
	route := h.options.Engine.RouteOf(x.step)
	i := 0
	for i < len(open) && (open[i].route != route || !open[i].suits(call.Deadline)) {
		i++
	}
	if i == len(open) {
		open = append(open, h.newGroup(route))
	}
	g := open[i]
	g.add(call, x)
	if route != store.Alone && len(g.calls) < maxGroup && g.charges < fullGroupCharges {
		return open
	}
	go h.send(g)
	return append(open[:i], open[i+1:]...)
}

// suits reports whether a deadline is close enough to those of the group's calls.
func (g *group) suits(deadline time.Time) bool {
	if deadline.Equal(g.earliest) || deadline.IsZero() || g.earliest.IsZero() {
		return deadline.Equal(g.earliest)
	}
	spread := max(deadline.Sub(g.earliest), g.latest.Sub(deadline))
	return spread <= time.Until(g.earliest)/deadlineParts
}

func (g *group) add(call *grpcserver.Call, x *exchange) {
	if len(g.calls) == 0 || call.Deadline.Before(g.earliest) {
		g.earliest = call.Deadline
	}
	if len(g.calls) == 0 || call.Deadline.After(g.latest) {
		g.latest = call.Deadline
	}
	g.calls = append(g.calls, call)
	g.exchanges = append(g.exchanges, *x)
	g.steps = append(g.steps, x.step)
	g.charges += len(x.step.Charges)
}

// send sends a group's steps to the store, and responds to its calls. It blocks on both.
func (h *batchHandler) send(g *group) {
	ctx := context.Background()
	if !g.earliest.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, g.earliest)
		defer cancel()
	}
	h.options.Engine.Send(ctx, g.route, g.steps)
	for i, call := range g.calls {
		h.endCall(call, &g.exchanges[i], g)
	}
	h.respond(g)
}

// respond sends the responses of a group's calls, and recycles the group.
func (h *batchHandler) respond(g *group) {
	grpcserver.Respond(g.calls)
	if cap(g.encoded) > maxPooledResponses {
		return
	}
	g.encoded = g.encoded[:0]
	clear(g.calls)
	clear(g.exchanges)
	clear(g.steps)
	g.calls = g.calls[:0]
	g.exchanges = g.exchanges[:0]
	g.steps = g.steps[:0]
	h.groups.Put(g)
}
