// Package faultproxy is a loopback TCP relay that can fall silent, as a network does in a partition.
package faultproxy

import (
	"context"
	"io"
	"net"
	"sync"
)

// Gate starts open.
type Gate struct {
	listener net.Listener
	stop     context.CancelFunc
	running  sync.WaitGroup

	mu sync.Mutex
	// mended is closed while the gate is open.
	mended chan struct{}
	isCut  bool
}

// To relays a free loopback port to the target.
func To(target string) (*Gate, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	g := &Gate{listener: listener, stop: stop, mended: make(chan struct{})}
	close(g.mended)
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

// Address is where to connect.
func (g *Gate) Address() string { return g.listener.Addr().String() }

// Cut holds back all bytes, both ways, and closes nothing.
func (g *Gate) Cut() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.isCut {
		g.isCut = true
		g.mended = make(chan struct{})
	}
}

// Mend delivers what was held back, as TCP would.
func (g *Gate) Mend() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.isCut {
		g.isCut = false
		close(g.mended)
	}
}

// Close ends every connection.
func (g *Gate) Close() {
	g.stop()
	_ = g.listener.Close() // it can only be closed already
	g.running.Wait()
}

func (g *Gate) relay(ctx context.Context, near net.Conn, target string) {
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
			_, _ = io.Copy(held{ctx, g, ends[0]}, ends[1]) // either end learns of it by being closed
		})
	}
	<-ctx.Done()
}

// held writes only while the gate is open.
type held struct {
	ctx  context.Context
	gate *Gate
	to   io.Writer
}

func (h held) Write(b []byte) (int, error) {
	h.gate.mu.Lock()
	mended := h.gate.mended
	h.gate.mu.Unlock()
	select {
	case <-mended:
		return h.to.Write(b)
	case <-h.ctx.Done():
		return 0, h.ctx.Err()
	}
}
