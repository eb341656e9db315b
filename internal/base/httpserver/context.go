package httpserver

import (
	"context"
	"sync"
	"time"
)

// requestContext is a request's context. As in net/http, it ends when the client closes the
// connection or the handler returns. It begins to watch the connection only when Done is first
// called.
type requestContext struct {
	conn *conn

	mu sync.Mutex
	// watched is nil until Done is called.
	watched context.Context
	cancel  context.CancelFunc
	// arrived receives what the watching goroutine has read, which is the start of the next request.
	arrived  chan []byte
	hasEnded bool
}

func (*requestContext) Deadline() (time.Time, bool) { return time.Time{}, false }

func (r *requestContext) Done() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.watched != nil {
		return r.watched.Done()
	}
	r.watched, r.cancel = context.WithCancel(r.conn.values)
	if r.hasEnded {
		r.cancel()
		return r.watched.Done()
	}
	r.arrived = make(chan []byte, 1)
	_ = r.conn.socket.SetReadDeadline(time.Time{}) // a closed socket fails the read
	go func() {
		next := make([]byte, 1)
		n, err := r.conn.socket.Read(next)
		if err != nil {
			r.cancel()
		}
		r.arrived <- next[:n]
	}()
	return r.watched.Done()
}

func (r *requestContext) Err() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.watched != nil:
		return r.watched.Err()
	case r.hasEnded:
		return context.Canceled
	}
	return nil
}

// Value asks the watched context if there is one, so that a context derived from r needs no goroutine
// to learn of its end.
func (r *requestContext) Value(key any) any {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.watched != nil {
		return r.watched.Value(key)
	}
	return r.conn.values.Value(key)
}

// end ends the context and stops watching. It adds any byte that was read meanwhile to the
// connection's input.
func (r *requestContext) end() {
	r.mu.Lock()
	r.hasEnded = true
	arrived := r.arrived
	r.mu.Unlock()
	if arrived == nil {
		return
	}
	r.cancel()
	r.conn.setReadDeadline(time.Unix(1, 0))
	r.conn.input = append(r.conn.input, <-arrived...)
}
