// Package embedded stores queues in a folder, with no outside service. It runs NATS JetStream
// inside the process, and opens no port.
package embedded

import (
	"errors"
	"fmt"

	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/queue/broker/embeddedbroker"
)

// Options configure an [Engine]. Dir is required: it is the folder for the queues' files, which
// only one process may use at a time.
type Options struct {
	Dir string
	// NoSync lets Enqueue return before its job is synced to the disk. A crash of the process then
	// still loses nothing, but a power cut loses about the last second of jobs. By default, a power
	// cut loses nothing either.
	NoSync bool
	// OnError, if not nil, is called with the errors of the embedded server and of its background
	// syncs.
	OnError func(error)
}

// Engine implements queue.Engine with a server inside the process. It is safe for concurrent use.
type Engine struct{ server *embeddedbroker.Broker }

// Open creates the folder if it is missing, and blocks until the queues in it have been recovered.
// It returns an error if Dir is empty or cannot be used, as when another process has locked it.
func Open(o Options) (*Engine, error) {
	if o.Dir == "" {
		return nil, errors.New("embedded: it needs a Dir")
	}
	server, err := embeddedbroker.Open(embeddedbroker.Options{Dir: o.Dir, NoSync: o.NoSync, OnError: o.OnError})
	if err != nil {
		return nil, fmt.Errorf("embedded: %w", err)
	}
	return &Engine{server}, nil
}

// Broker implements the Engine interface of package queue, and is for that package's own use.
func (e *Engine) Broker() broker.Broker { return e.server }

// Close stops the server and unlocks the folder, and blocks until that is done. Close the engine's
// queues first.
func (e *Engine) Close() { e.server.Close() }
