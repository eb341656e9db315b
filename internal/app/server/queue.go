package server

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/gateway"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/queue/broker/embeddedbroker"
	"github.com/weirhq/weir/internal/queue/broker/kafkabroker"
	"github.com/weirhq/weir/internal/queue/broker/natsbroker"
)

// Embedded is the address of the queue in the data dir.
const Embedded = "embedded"

// Queue is for the gateway's routes that have one.
type Queue struct {
	// Address is Embedded, or a URL of NATS or Kafka.
	Address string
	// Sync is nil unless the operator has chosen. The embedded queue then syncs.
	Sync       *bool
	AcceptOnly bool
}

// Check finds what is wrong without opening anything.
func (q Queue) Check() error {
	switch isEmbedded := q.Address == Embedded; {
	case !isEmbedded && !strings.HasPrefix(q.Address, "nats://") && !strings.HasPrefix(q.Address, "kafka://"):
		return errors.New("--queue must be embedded, or a URL that starts with nats:// or kafka://")
	case !isEmbedded && q.Sync != nil && *q.Sync:
		return errors.New("--queue-sync is for the embedded queue; a broker has its own setting")
	case isEmbedded && q.AcceptOnly:
		return errors.New("--queue-accept-only needs a --queue that other nodes share")
	}
	return nil
}

func (n *node) queues(counters store.Store) gateway.Queues {
	return gateway.Queues{
		Store:       counters,
		Nodes:       n.Fleet.Nodes,
		AcceptOnly:  n.Queue.AcceptOnly,
		MayHoldJobs: n.mayHoldJobs(),
		Open: func() (broker.Broker, error) {
			b, err := n.openBroker()
			if err != nil {
				return nil, fmt.Errorf("--queue: %w", err)
			}
			if _, isShared := counters.(store.Shared); !isShared && n.Queue.Address != Embedded && !n.Queue.AcceptOnly {
				n.events.Emit(
					slog.LevelWarn,
					event.QueueWarning,
					slog.String(
						"warning",
						"the store is memory, so each node delivers at a queue's whole rate; set --store to share it",
					),
				)
			}
			return b, nil
		},
	}
}

// mayHoldJobs reports whether a route may have queued any before the node started.
func (n *node) mayHoldJobs() bool {
	if strings.HasPrefix(n.Queue.Address, "nats:") || strings.HasPrefix(n.Queue.Address, "kafka:") {
		return true
	}
	_, err := os.Stat(n.queueDir())
	return n.Store.DataDir != "" && err == nil
}

func (n *node) queueDir() string { return filepath.Join(n.Store.DataDir, "queue") }

func (n *node) openBroker() (broker.Broker, error) {
	switch address := n.Queue.Address; {
	case strings.HasPrefix(address, "nats:"):
		return natsbroker.Open(address, n.Store.Namespace)
	case strings.HasPrefix(address, "kafka:"):
		return kafkabroker.Open(address, n.Store.Namespace)
	case n.Store.DataDir == "":
		return nil, errors.New("the embedded queue needs a --data-dir")
	}
	return embeddedbroker.Open(embeddedbroker.Options{
		Dir: n.queueDir(), NoSync: n.Queue.Sync != nil && !*n.Queue.Sync,
		OnError: func(err error) { n.events.Emit(slog.LevelError, event.QueueWarning, slog.Any("error", err)) },
	})
}
