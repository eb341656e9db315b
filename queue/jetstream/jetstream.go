// Package jetstream keeps queues in a NATS JetStream server or cluster.
package jetstream

import (
	"cmp"
	"fmt"

	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/queue/broker/natsbroker"
)

// Options configure an [Engine]. URL is required.
type Options struct {
	// URL is like nats://user:password@host1:4222,host2:4222?tls=true. Its other options are ca, cert, key, creds and replicas.
	URL string
	// Namespace keeps applications apart. It is "weir" by default.
	Namespace string
}

// Engine is a queue.Engine.
type Engine struct{ client *natsbroker.Broker }

// Open fails if the URL is wrong, or a server refuses the account or is not trusted. It succeeds if none answers.
func Open(o Options) (*Engine, error) {
	client, err := natsbroker.Open(o.URL, cmp.Or(o.Namespace, "weir"))
	if err != nil {
		return nil, fmt.Errorf("jetstream: %w", err)
	}
	return &Engine{client}, nil
}

// Broker is for package queue's own use.
func (e *Engine) Broker() broker.Broker { return e.client }

// Close comes after that of its queues.
func (e *Engine) Close() { e.client.Close() }
