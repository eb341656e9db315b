// Package embedded keeps queues in a folder, by a NATS JetStream inside the process that opens no port.
package embedded

import (
	"errors"
	"fmt"

	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/queue/broker/embeddedbroker"
)

// Options configure an [Engine]. Dir is required, and only one process can have it.
type Options struct {
	Dir string
	// NoSync lets Enqueue return before its job is synced to the disk. A crash then still loses
	// nothing, but a power cut loses about the last second. By default it loses nothing either.
	NoSync bool
	// OnError hears of the server's own faults.
	OnError func(error)
}

// Engine is a queue.Engine.
type Engine struct{ server *embeddedbroker.Broker }

// Open makes the folder if it is missing, and returns when what is in it has been recovered.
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

// Broker is for package queue's own use.
func (e *Engine) Broker() broker.Broker { return e.server }

// Close comes after that of its queues.
func (e *Engine) Close() { e.server.Close() }
