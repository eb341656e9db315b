// Package faultproxy is a TCP proxy on loopback that can simulate a network partition.
package faultproxy

import (
	"context"
	"io"
	"net"
	"sync"
)

// Proxy forwards TCP connections to one target. Traffic flows until Cut is called. A Proxy is safe
// for concurrent use.
type Proxy struct {
	listener net.Listener
	stop     context.CancelFunc
	running  sync.WaitGroup

	mu sync.Mutex
	// flowing is closed while traffic flows. Between Cut and Heal it is open, and writers wait on
	// it.
	flowing chan struct{}
	isCut   bool
}

// Start listens on a free loopback port, and forwards each connection to target in the background.
// Call Close when done.
func Start(target string) (*Proxy, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	g := &Proxy{listener: listener, stop: stop, flowing: make(chan struct{})}
	close(g.flowing)
	g.running.Go(func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			g.running.Go(func() { g.relay(ctx, near, target) })
		}
	})
	return g, nil
}

// Address returns the host and port on which the proxy listens.
func (g *Proxy) Address() string { return g.listener.Addr().String() }

// Cut starts a partition. The proxy holds back all bytes in both directions until Heal is called,
// but keeps the connections open.
func (g *Proxy) Cut() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.isCut {
		g.isCut = true
		g.flowing = make(chan struct{})
	}
}

// Heal ends a partition. The bytes that were held back are then delivered, as TCP would do.
func (g *Proxy) Heal() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.isCut {
		g.isCut = false
		close(g.flowing)
	}
}

// Close stops listening, closes every connection, and waits for the proxy's goroutines to end.
func (g *Proxy) Close() {
	g.stop()
	_ = g.listener.Close() // This fails only if the listener is already closed.
	g.running.Wait()
}

// relay connects a client to target, and copies in both directions until either side closes.
func (g *Proxy) relay(ctx context.Context, near net.Conn, target string) {
	defer near.Close()
	far, err := new(net.Dialer).DialContext(ctx, "tcp", target)
	if err != nil {
		return
	}
	defer far.Close()
	ctx, end := context.WithCancel(ctx)
	defer end()
	for _, ends := range [][2]net.Conn{{near, far}, {far, near}} {
		g.running.Go(func() {
			defer end()
			_, _ = io.Copy(pausableWriter{ctx, g, ends[0]}, ends[1]) // Any error closes both connections.
		})
	}
	<-ctx.Done()
}

// pausableWriter is a writer that blocks while its proxy is cut.
type pausableWriter struct {
	ctx   context.Context
	proxy *Proxy
	to    io.Writer
}

func (h pausableWriter) Write(b []byte) (int, error) {
	h.proxy.mu.Lock()
	mended := h.proxy.flowing
	h.proxy.mu.Unlock()
	select {
	case <-mended:
		return h.to.Write(b)
	case <-h.ctx.Done():
		return 0, h.ctx.Err()
	}
}
