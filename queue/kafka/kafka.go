// Package kafka keeps queues in Kafka.
package kafka

import (
	"cmp"
	"fmt"

	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/queue/broker/kafkabroker"
)

// Options configure an [Engine]. URL is required.
type Options struct {
	// URL is the address of the servers, such as
	// kafka://user:password@host1:9092,host2:9092?tls=true&sasl=scram-sha-512. Its other options
	// are ca, cert, key, partitions and replicas.
	URL string
	// Namespace prefixes the names of the topics, so that several applications can use one cluster.
	// The default is "weir".
	Namespace string
}

// Engine implements queue.Engine on Kafka. It is safe for concurrent use.
type Engine struct{ client *kafkabroker.Broker }

// Open tries to reach Kafka for up to three seconds. It returns an error if the URL is invalid, or
// a server rejects the credentials or has an untrusted certificate. It succeeds if no server
// responds.
func Open(o Options) (*Engine, error) {
	client, err := kafkabroker.Open(o.URL, cmp.Or(o.Namespace, "weir"))
	if err != nil {
		return nil, fmt.Errorf("kafka: %w", err)
	}
	return &Engine{client}, nil
}

// Broker implements the Engine interface of package queue, and is for that package's own use.
func (e *Engine) Broker() broker.Broker { return e.client }

// Close ends the use of the engine. Close its queues first, since each has its own connections.
func (e *Engine) Close() { e.client.Close() }
