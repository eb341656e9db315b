package envoy

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"golang.org/x/net/http2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/weirhq/weir/internal/base/filewatch"
	"github.com/weirhq/weir/internal/frontend/envoyconfig"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/limit/store/redis"
	"github.com/weirhq/weir/internal/testenv"
)

// setup describes a server. Its descriptors define the domain "files", and its limits decide any other.
type setup struct {
	store               store.Store
	descriptors, limits string
	observer            engine.Observer
	options             Options
	server              ServerOptions
}

// served is a Server with a gRPC client on one connection in memory, which also works in fake time.
type served struct {
	*testing.T
	engine *engine.Engine
	conn   *grpc.ClientConn
	gate   *gate
}

func serve(t *testing.T, s setup) *served {
	p := testenv.Must[*policy.Policy](t)(policy.Parse([]byte("{baseline: none, limits: [" + s.limits + "]}")))
	r := &served{T: t, engine: engine.New(engine.Options{Store: s.store, Policy: p, Observer: s.observer}), gate: &gate{}}
	t.Cleanup(r.engine.Close)
	s.options.Engine = r.engine
	s.options.UsePolicy = true
	service := New(s.options)
	files := []filewatch.File{{Content: []byte("{domain: files, descriptors: [" + s.descriptors + "]}")}}
	service.SetConfig(testenv.Must[*envoyconfig.Config](t)(envoyconfig.Parse(files, false)))

	server, listener := NewServer(service, s.server), bufconn.Listen(1<<20)
	go server.Serve(memoryListener{listener}) //nolint:errcheck // it fails only when Shutdown stops it
	r.gate.Conn = testenv.Must[net.Conn](t)(listener.Dial())
	dial := func(context.Context, string) (net.Conn, error) { return r.gate, nil }
	r.conn = testenv.Must[*grpc.ClientConn](t)(grpc.NewClient("passthrough:weir", grpc.WithContextDialer(dial), grpc.WithTransportCredentials(insecure.NewCredentials())))
	t.Cleanup(func() {
		_ = r.conn.Close()
		testenv.NoError(t, server.Shutdown(context.Background()))
	})
	// This completes the handshake. It needs no token.
	testenv.Must[*healthpb.HealthCheckResponse](t)(healthpb.NewHealthClient(r.conn).Check(t.Context(), &healthpb.HealthCheckRequest{}))
	return r
}

// memoryListener fails as a real listener does once it is closed.
type memoryListener struct{ *bufconn.Listener }

func (l memoryListener) Accept() (net.Conn, error) {
	socket, err := l.Listener.Accept()
	if err != nil {
		return nil, net.ErrClosed
	}
	return socket, nil
}

// gate is a connection that can gather writes, so that the server gets them in one read.
type gate struct {
	net.Conn
	mu       sync.Mutex
	gathered *bytes.Buffer
}

func (g *gate) Write(p []byte) (int, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.gathered != nil {
		return g.gathered.Write(p)
	}
	return g.Conn.Write(p)
}

func (g *gate) shut() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.gathered = new(bytes.Buffer)
}

// requests counts the whole requests that have been gathered.
func (g *gate) requests() (n int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for framer := http2.NewFramer(nil, bytes.NewReader(g.gathered.Bytes())); ; {
		frame, err := framer.ReadFrame()
		if err != nil {
			return n
		}
		if data, ok := frame.(*http2.DataFrame); ok && data.StreamEnded() {
			n++
		}
	}
}

func (g *gate) open() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	_, err := g.gathered.WriteTo(g.Conn)
	g.gathered = nil
	return err
}

// call is a call of ShouldRateLimit, and then its result.
type call struct {
	ctx     context.Context
	request *rls.RateLimitRequest

	done     chan struct{}
	response *rls.RateLimitResponse
	err      error
	endedAt  time.Time
}

// newCall takes descriptors such as "k=v k2=v2".
func newCall(domain string, descriptors ...string) *call {
	c := &call{ctx: context.Background(), request: &rls.RateLimitRequest{Domain: domain}, done: make(chan struct{})}
	for _, pairs := range descriptors {
		d := &common.RateLimitDescriptor{}
		for pair := range strings.FieldsSeq(pairs) {
			key, value, _ := strings.Cut(pair, "=")
			d.Entries = append(d.Entries, &common.RateLimitDescriptor_Entry{Key: key, Value: value})
		}
		c.request.Descriptors = append(c.request.Descriptors, d)
	}
	return c
}

// statedTimeout has the client send a timeout, and yet wait for whatever the server responds.
type statedTimeout struct {
	context.Context
	timeout time.Duration
}

func (c statedTimeout) Deadline() (time.Time, bool) { return time.Now().Add(c.timeout), true }

func (c *call) within(timeout time.Duration) *call {
	c.ctx = statedTimeout{c.ctx, timeout}
	return c
}

func (c *call) isDone() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

// result waits for the call, and gives the overall code and what each descriptor has left, or the error's code.
func (c *call) result() string {
	<-c.done
	if c.err != nil {
		return status.Code(c.err).String()
	}
	result := c.response.OverallCode.String()
	for _, s := range c.response.Statuses {
		result += fmt.Sprint(" ", s.LimitRemaining)
	}
	return result
}

// start does not wait for the call.
func (r *served) start(c *call) *call {
	go func() {
		defer close(c.done)
		c.response, c.err = rls.NewRateLimitServiceClient(r.conn).ShouldRateLimit(c.ctx, c.request)
		c.endedAt = time.Now()
	}()
	return c
}

// together starts the calls so that they arrive in one read, in any order, and returns when that was.
func (r *served) together(calls ...*call) time.Time {
	r.gate.shut()
	for _, c := range calls {
		r.start(c)
	}
	testenv.Eventually(r, "the requests", func() bool { return r.gate.requests() == len(calls) })
	testenv.NoError(r, r.gate.open())
	return time.Now()
}

func stillClock() int64 { return time.Date(2031, 3, 3, 0, 0, 10, 0, time.UTC).UnixMicro() }

func inMemory(t *testing.T) store.Store {
	s := testenv.Must[*memory.Store](t)(memory.Open(memory.Options{Clock: stillClock}))
	t.Cleanup(func() { _ = s.Close() })
	return s
}

func inRedis(t *testing.T, url string) store.Store {
	s := testenv.Must[*redis.Store](t)(redis.Open(redis.Options{URL: url, Timeout: time.Minute, Clock: stillClock}))
	t.Cleanup(func() { _ = s.Close() })
	return s
}

const (
	roundTrip    = time.Millisecond
	storeTimeout = 100 * time.Millisecond
)

// distant is a shared store for tests in fake time. A key that ends in "!" is on a second server, which never responds.
type distant struct {
	store.Store
	// trips counts the round trips, and steps the steps in them.
	trips, steps atomic.Int64
}

func newDistant(t *testing.T) *distant {
	s := testenv.Must[*memory.Store](t)(memory.Open(memory.Options{}))
	t.Cleanup(func() { _ = s.Close() })
	return &distant{Store: s}
}

func (*distant) Health() *store.Health            { return &store.Health{Nodes: 1, Known: true} }
func (*distant) Returned(*store.Charge) time.Time { return time.Time{} }
func (*distant) Timeout() time.Duration           { return storeTimeout }

func (*distant) RouteOf(step *store.Step) store.Route {
	if len(step.Charges) > 0 && bytes.HasSuffix(step.Charges[0].Key.Bytes(), []byte("!")) {
		return 1
	}
	return 0
}

func (d *distant) Apply(ctx context.Context, step *store.Step) error {
	d.ApplyEach(ctx, []*store.Step{step})
	return step.Err
}

func (d *distant) ApplyEach(ctx context.Context, steps []*store.Step) {
	if len(steps) == 0 {
		return
	}
	d.trips.Add(1)
	d.steps.Add(int64(len(steps)))
	wait := roundTrip
	for _, step := range steps {
		if d.RouteOf(step) == 1 {
			wait = storeTimeout
		}
	}
	select {
	case <-time.After(wait):
	case <-ctx.Done():
	}
	for _, step := range steps {
		step.Err = errors.New("no answer")
		if ctx.Err() == nil && d.RouteOf(step) == 0 {
			step.Err = d.Store.Apply(ctx, step)
		}
	}
}
