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
	// URL is the address of the servers, such as
	// nats://user:password@host1:4222,host2:4222?tls=true. Its other options are ca, cert, key,
	// creds and replicas.
	URL string
	// Namespace prefixes the names of the streams, so that several applications can use one server.
	// The default is "weir".
	Namespace string
}

// Engine implements queue.Engine on a connection to NATS. It reconnects by itself, and is safe for
// concurrent use.
type Engine struct{ client *natsbroker.Broker }

// Open blocks for one attempt to connect. It returns an error if the URL is invalid, or a server
// rejects the credentials or has an untrusted certificate. If no server responds, Open succeeds and
// connects in the background.
func Open(o Options) (*Engine, error) {
	client, err := natsbroker.Open(o.URL, cmp.Or(o.Namespace, "weir"))
	if err != nil {
		return nil, fmt.Errorf("jetstream: %w", err)
	}
	return &Engine{client}, nil
}

// Broker implements the Engine interface of package queue, and is for that package's own use.
func (e *Engine) Broker() broker.Broker { return e.client }

// Close waits up to a second for the last acknowledgements to be sent, and closes the connection.
// Close the engine's queues first.
func (e *Engine) Close() { e.client.Close() }
