package drill

import (
	"context"
	"net"
	"net/http"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/api/client"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/frontend/httpapi"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/store/redis"
)

// waitTimeout is how long the drill waits for a response or a recovery before it counts a failure.
const waitTimeout = 15 * time.Second

// fleet is a set of nodes that serve HTTP on loopback, each with its own connection to Redis.
type fleet struct {
	clients []*client.Client
	closers []func()
	// versions is nil unless the nodes follow a control plane.
	versions *rollback
}

// start starts the nodes, and a client for each. Call close afterwards, even if it fails.
func (f *fleet) start(ctx context.Context, o *Options, url, namespace string) error {
	for range o.Nodes {
		counters, err := redis.Open(redis.Options{URL: url, Namespace: namespace, Timeout: o.StoreTimeout})
		if err != nil {
			return err
		}
		e, stop, err := f.startEngine(ctx, engine.Options{
			Store:  counters,
			Policy: o.Policy,
			Fleet:  engine.Fleet{Nodes: o.Nodes, Ramp: engine.DefaultRamp},
		})
		server := &http.Server{Handler: httpapi.New(httpapi.Options{Engine: e}), ReadHeaderTimeout: waitTimeout}
		f.closers = append(f.closers, func() {
			_ = server.Close()
			stop()
			_ = counters.Close()
		})
		if err != nil {
			return err
		}
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return err
		}
		// If Serve fails, the drill reports the calls that got no response.
		go func() { _ = server.Serve(listener) }()
		nodeURL := "http://" + listener.Addr().String()
		c, err := client.New(client.Options{Nodes: []string{nodeURL}, Timeout: o.StoreTimeout + waitTimeout})
		if err != nil {
			return err
		}
		f.clients = append(f.clients, c)
		f.closers = append(f.closers, c.Close)
	}
	return nil
}

func (f *fleet) startEngine(ctx context.Context, options engine.Options) (e *engine.Engine, stop func(), err error) {
	if f.versions != nil {
		return f.versions.startNode(ctx, options)
	}
	e = engine.New(options)
	return e, e.Close, nil
}

// recovers reports whether every node stops giving degraded decisions within waitTimeout.
func (f *fleet) recovers(ctx context.Context, request decision.Request) bool {
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	request.Peek = true
	for _, c := range f.clients {
		for {
			response, err := c.Check(ctx, &request)
			if err == nil && !response.Degraded {
				break
			}
			if sleep.For(ctx, 20*time.Millisecond) != nil {
				return false
			}
		}
	}
	return true
}

func (f *fleet) close() {
	for _, end := range slices.Backward(f.closers) {
		end()
	}
}
