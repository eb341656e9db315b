// Package event delivers a node's operational events, such as a store outage, to its logs without
// ever blocking a decision.
//
// event.go has the Sink that delivers events, and kind.go lists their kinds. health.go and saves.go
// turn repeated failures into one event when they start and one when they end.
package event

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
)

// A detail with one of these keys becomes the subject of the event's entry in the audit log.
const (
	RouteKey    = "route"
	UpstreamKey = "upstream"
)

// Event is one thing that happened on a node, with its log level and details.
type Event struct {
	Time    time.Time
	Kind    Kind
	Level   slog.Level
	Details []slog.Attr
}

// sinkCapacity is how many events can wait for the handler before new ones are dropped.
const sinkCapacity = 1024

// Sink passes events to one handler, in order and in the background. It is safe for concurrent use.
// A nil *Sink is valid, and discards events.
type Sink struct {
	events  chan Event
	dropped atomic.Int64
	stop    chan struct{}
	running sync.WaitGroup
}

// NewSink returns a Sink that calls handle for each event, on one background goroutine, until Close
// is called.
func NewSink(handle func(Event)) *Sink {
	s := &Sink{events: make(chan Event, sinkCapacity), stop: make(chan struct{})}
	s.running.Go(func() {
		for {
			select {
			case e := <-s.events:
				handle(e)
			case <-s.stop:
				if len(s.events) == 0 {
					return
				}
			}
			if n := s.dropped.Swap(0); n > 0 {
				handle(Event{time.Now(), Dropped, slog.LevelWarn, []slog.Attr{slog.Int64("count", n)}})
			}
		}
	})
	return s
}

// Emit queues an event for the handler, and never blocks. If the buffer is full, it drops the
// event, and the handler later gets a Dropped event with the count.
func (s *Sink) Emit(level slog.Level, kind Kind, details ...slog.Attr) {
	if s == nil {
		return
	}
	select {
	case s.events <- Event{time.Now(), kind, level, details}:
	default:
		s.dropped.Add(1)
	}
}

// Failure returns a function that emits its error as an error-level event of the given kind.
func (s *Sink) Failure(kind Kind) func(error) {
	return func(err error) { s.Emit(slog.LevelError, kind, slog.Any("error", err)) }
}

// Warning returns a function that emits its text as a warning-level event of the given kind.
func (s *Sink) Warning(kind Kind) func(string) {
	return func(warning string) { s.Emit(slog.LevelWarn, kind, slog.String("warning", warning)) }
}

// Close blocks until the queued events have been handled, and stops the Sink. Call it only once.
func (s *Sink) Close() {
	if s != nil {
		close(s.stop)
		s.running.Wait()
	}
}

// Log returns a handler for NewSink that writes each event to logger.
func Log(logger *slog.Logger) func(Event) {
	return func(e Event) { logger.LogAttrs(context.Background(), e.Level, string(e.Kind), e.Details...) }
}
