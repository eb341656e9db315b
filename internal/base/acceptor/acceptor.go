// Package acceptor accepts a server's connections, and keeps track of them so that the server can
// shut down.
package acceptor

import (
	"errors"
	"log"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// After a temporary failure to accept, as when the process has no file descriptor left, Serve pauses.
// The pause doubles with each failure in a row, so that the failures do not flood the log.
const (
	firstPause   = 5 * time.Millisecond
	longestPause = time.Second
)

// Acceptor serves each connection, of type C, in a goroutine of its own. Set its fields before the
// first call of Serve. It is then safe for concurrent use.
type Acceptor[C comparable] struct {
	// Open wraps a socket that was just accepted. It must not block.
	Open func(net.Conn) C
	// Handle serves a connection until it ends.
	Handle func(C)
	// ErrorLog gets a line for each temporary failure to accept. It may be nil.
	ErrorLog *log.Logger

	isStopped atomic.Bool
	mu        sync.Mutex
	listeners []net.Listener
	conns     map[C]struct{}
	serving   sync.WaitGroup
}

// Serve accepts connections, and blocks until the listener fails for good. It returns nil after Stop,
// which closes the listener.
func (a *Acceptor[C]) Serve(listener net.Listener) error {
	if !a.unlessStopped(func() { a.listeners = append(a.listeners, listener) }) {
		_ = listener.Close() // this fails only if the listener is closed already
		return nil
	}
	for pause := firstPause; ; {
		socket, err := listener.Accept()
		switch {
		case err == nil:
			pause = firstPause
			a.Start(socket)
		case a.IsStopped():
			return nil
		case !isTemporary(err):
			return err
		default:
			if a.ErrorLog != nil {
				a.ErrorLog.Printf("could not accept a connection: %v; retrying in %v", err, pause)
			}
			time.Sleep(pause)
			pause = min(2*pause, longestPause)
		}
	}
}

// isTemporary reports whether a listener may accept connections again after the error.
func isTemporary(err error) bool {
	var failure interface{ Temporary() bool }
	return errors.As(err, &failure) && failure.Temporary() ||
		errors.Is(err, syscall.ENOBUFS) || errors.Is(err, syscall.ENOMEM)
}

// unlessStopped runs change under the lock and reports true, unless Stop has been called.
func (a *Acceptor[C]) unlessStopped(change func()) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.IsStopped() {
		return false
	}
	change()
	return true
}

// Start serves a socket in the background, or closes it after Stop.
func (a *Acceptor[C]) Start(socket net.Conn) {
	isStarted := a.unlessStopped(func() {
		c := a.Open(socket)
		if a.conns == nil {
			a.conns = map[C]struct{}{}
		}
		a.conns[c] = struct{}{}
		a.serving.Go(func() {
			a.Handle(c)
			a.mu.Lock()
			defer a.mu.Unlock()
			delete(a.conns, c)
		})
	})
	if !isStarted {
		_ = socket.Close() // the client has been sent nothing
	}
}

// Stop closes the listeners. No connection starts after it returns, and those that are open go on.
func (a *Acceptor[C]) Stop() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.isStopped.Store(true)
	for _, listener := range a.listeners {
		_ = listener.Close() // this fails only if the listener is closed already
	}
}

// IsStopped reports whether Stop has been called. It never blocks.
func (a *Acceptor[C]) IsStopped() bool { return a.isStopped.Load() }

// Conns returns the connections that are being served.
func (a *Acceptor[C]) Conns() []C {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Collect(maps.Keys(a.conns))
}

// Wait blocks until every connection has been served. Call it only after Stop.
func (a *Acceptor[C]) Wait() { a.serving.Wait() }
