package gateway

import (
	"context"
	"io"
	"net/http"
	"net/http/httputil"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/httpattrs"
	"github.com/weirhq/weir/internal/limit/keepalive"
	"github.com/weirhq/weir/internal/limit/policy"
)

// smallBodyTime is how long a client has to send a body that the gateway reads itself.
const smallBodyTime = 30 * time.Second

func (g *Gateway) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	g.serving.Add(1)
	defer g.serving.Done()
	if r.ContentLength != 0 {
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(smallBodyTime)) // both protocols have one
	}
	t := g.table.Load()
	if t.hasBroker && strings.HasPrefix(r.URL.Path, jobsPath) {
		g.poll(w, r)
		return
	}
	x := &exchange{Gateway: g, table: t, w: w, in: r, call: g.Policy.Engine.NewCall()}
	defer g.Policy.Engine.Recycle(x.call)
	x.serve()
	x.linger()
}

func (x *exchange) serve() {
	r := x.in
	err := x.recognise()
	if err == nil && x.route.LLM != nil && !x.isUnmetered() {
		x.callModel()
		return
	}
	if err == nil {
		err = x.Policy.Engine.Decide(r.Context(), x.call)
	}
	if err != nil {
		x.turnAway(err)
		return
	}
	d := &x.call.Decision
	if !d.Allowed && (d.Reason != engine.LimitExceeded || !x.route.FallsBackOnLimit || x.isQueued) {
		x.deny()
		return
	}
	if d.Ticket != "" {
		end := keepalive.Alive(r.Context(), exchangeTicket{keepalive.Of(x.Policy.Engine, d), x})
		defer func() { end(x.finishStatus()) }()
	}
	if d.Delay > 0 && sleep.For(r.Context(), d.Delay) != nil {
		x.wasHeldBack = true
		x.w.Header().Set(sourceHeader, string(fromNowhere))
		x.send(wire.Denial(engine.Overloaded, nil), time.Second)
		return
	}
	if x.isQueued {
		r.Body = x.impatient(r.Body)
		x.accept()
		return
	}
	proxy := httputil.ReverseProxy{
		Rewrite:        x.rewrite,
		Transport:      x,
		ModifyResponse: x.finishHeader,
		ErrorHandler:   x.fail,
		BufferPool:     buffers{x.Gateway},
		ErrorLog:       x.proxyLog,
	}
	defer x.tidyUp()
	proxy.ServeHTTP(x.w, r)
}

// lingerOnBody is how long the rest of a body is read after its answer.
const lingerOnBody = time.Second

// linger lets a client finish sending a body that was not wanted. Closing on it would reset the connection, and lose the answer.
func (x *exchange) linger() {
	if r := x.in; r.ContentLength == 0 || r.ProtoMajor != 1 || !x.isRefused || x.streamed != nil {
		return
	}
	connection := http.NewResponseController(x.w)
	if connection.SetReadDeadline(time.Now().Add(lingerOnBody)) == nil && connection.Flush() == nil {
		_, _ = io.Copy(io.Discard, x.in.Body) // it is only in the way
	}
}

func (x *exchange) sendProblem(problem httperr.Problem) {
	x.isRefused = true
	problem.Send(x.w)
}

func (x *exchange) tidyUp() {
	if x.streamed != nil {
		x.streamed.detach()
	}
	if x.tunnel != nil {
		_ = x.tunnel.Close() // the proxy leaves one open that it has refused
	}
	if x.isStillArriving() {
		_ = http.NewResponseController(
			x.w,
		).SetReadDeadline(
			time.Now().Add(lingerOnBody),
		) // the server reads on before it closes
	}
}

func (x *exchange) turnAway(err error) {
	x.w.Header().Set(sourceHeader, string(fromNowhere))
	if problem := httperr.New(httpattrs.StatusOf(err)); problem.Status == http.StatusServiceUnavailable {
		x.send(problem, time.Second)
	} else {
		x.send(problem, 0)
	}
}

// send gives a problem in the shape that the route's callers expect.
func (x *exchange) send(problem httperr.Problem, retryAfter time.Duration) {
	if x.route != nil && x.route.LLM != nil {
		x.sendRefusal(httperr.Problem{Status: problem.Status, Detail: problem.Detail, RetryAfter: retryAfter})
		return
	}
	if retryAfter > 0 {
		x.w.Header().Set("Retry-After", wire.RetryAfter(retryAfter))
	}
	x.sendProblem(problem)
}

// recognise finds the route and the caller.
func (x *exchange) recognise() (err error) {
	x.path, err = forwardedPath(x.in)
	if err != nil {
		return err
	}
	x.extractor = x.Policy.Extractor()
	if err := x.findRoute(); err != nil {
		return err
	}
	x.fromProxy = x.extractor.Trusts(policy.ParseAddress(x.in.RemoteAddr))
	if err := x.cleanHeaders(); err != nil {
		return err
	}
	c := x.call
	shown := x.withKeyInPlace()
	c.Attributes, err = x.extractor.AppendWithMethods(c.Attributes, shown, x.overrides)
	x.in.Body = shown.Body
	if err != nil {
		return err
	}
	c.Attributes = x.appendRoutes(c.Attributes)
	c.LoosePath = true
	c.IsWatched = true
	return x.identify()
}

// identify comes before the limits, so that a stranger spends no one's quota.
func (x *exchange) identify() error {
	p, _ := x.Policy.Engine.Policy()
	if !x.table.identifies && p.Lookup == nil && p.Trust("priority") == policy.Unsourced {
		return nil
	}
	e, ok := x.evaluations.Get().(*policy.Evaluation)
	if !ok {
		e = &policy.Evaluation{}
	}
	defer x.evaluations.Put(e)
	p.Identify(e, x.call.Attributes)
	if text := p.Vouched(e, "priority"); text != "" {
		x.priority, _ = strconv.Atoi(text) // any other text is the lowest
	}
	if !x.table.identifies {
		return nil
	}
	if x.route.LLM != nil {
		x.tenant = strings.Clone(p.Value(e, x.route.LLM.Tenant))
	}
	if x.route.Queue != nil {
		for _, name := range x.route.Queue.Attributes {
			if value := p.Vouched(e, name); value != "" && !p.IsSecret(name) {
				x.vouched = append(x.vouched, name, value)
			}
		}
	}
	for _, r := range append(slices.Clip(x.otherRoutes), x.route) {
		for _, name := range r.Require {
			// A cache in front would give anyone what only some may have.
			x.personal = true
			if p.Vouched(e, name) == "" {
				return httperr.New(
					http.StatusUnauthorized,
					"This request has no verified "+name+": its key or token is missing, or is not known here.",
				)
			}
		}
	}
	// The policy may have changed since the route was held to it.
	isProven := func(name string) bool { return p.IsProven(e, name) }
	if x.route.Require != nil && x.route.LendsCredentials() && !slices.ContainsFunc(x.route.Require, isProven) {
		return httperr.New(
			http.StatusUnauthorized,
			"This request's key cannot be verified, since the policy looks no keys up.",
		)
	}
	return nil
}

func (x *exchange) deny() {
	d := &x.call.Decision
	x.Dialect.SetHeaders(x.w.Header(), d)
	if x.route.LLM != nil {
		x.sendRefusal(denialOf(d))
	} else {
		x.sendProblem(wire.Denial(d.Reason, wire.Violated(d)))
	}
}

// finishStatus is unknown if the client has gone, so that hanging up earns no refund.
func (x *exchange) finishStatus() int {
	switch {
	case x.wasHeldBack:
		return http.StatusServiceUnavailable
	case x.in.Context().Err() != nil:
		return 0
	}
	return x.status
}

// exchangeTicket also tells the engine when the upstream had the request and gave no answer.
type exchangeTicket struct {
	keepalive.Ticket
	*exchange
}

func (t exchangeTicket) Finish(ctx context.Context, status int) {
	usage := engine.Usage{Status: status, IsUnanswered: status == 0 && t.cause != nil && t.in.Context().Err() == nil}
	_, _ = t.Policy.Engine.Finish(ctx, t.call.Decision.Ticket, usage) // the charges then stand
}

type buffer = [32 << 10]byte

type buffers struct{ *Gateway }

func (b buffers) Get() []byte {
	if used, ok := b.buffers.Get().(*buffer); ok {
		return used[:]
	}
	return new(buffer)[:]
}

func (b buffers) Put(used []byte) { b.buffers.Put((*buffer)(used)) }
