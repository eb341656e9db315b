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
	// URL is like kafka://user:password@host1:9092,host2:9092?tls=true&sasl=scram-sha-512.
	// Its other options are ca, cert, key, partitions and replicas.
	URL string
	// Namespace keeps applications apart. It is "weir" by default.
	Namespace string
}

// Engine is a queue.Engine.
type Engine struct{ client *kafkabroker.Broker }

// Open fails if the URL is wrong, or a server refuses the account or is not trusted. It succeeds if none answers.
func Open(o Options) (*Engine, error) {
	client, err := kafkabroker.Open(o.URL, cmp.Or(o.Namespace, "weir"))
	if err != nil {
		return nil, fmt.Errorf("kafka: %w", err)
	}
	return &Engine{client}, nil
}

// Broker is for package queue's own use.
func (e *Engine) Broker() broker.Broker { return e.client }

// Close comes after that of its queues.
func (e *Engine) Close() { e.client.Close() }
