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

// Embedded is the Queue.Address of the built-in broker, which keeps its jobs in the data dir.
const Embedded = "embedded"

// Queue configures the broker for the gateway's routes that have a queue.
type Queue struct {
	// Address is Embedded, or a nats:// or kafka:// URL.
	Address string
	// Sync says whether the embedded broker syncs jobs to disk. It is nil if the operator has not
	// chosen, and the broker then syncs.
	Sync *bool
	// AcceptOnly makes the node accept jobs but leave their delivery to other nodes.
	AcceptOnly bool
}

// Check returns an error if the settings are invalid or contradict each other. It does no I/O.
func (q Queue) Check() error {
	isEmbedded := q.Address == Embedded
	switch {
	case !isEmbedded && !strings.HasPrefix(q.Address, "nats://") && !strings.HasPrefix(q.Address, "kafka://"):
		return errors.New("--queue must be embedded, or a URL that starts with nats:// or kafka://")
	case !isEmbedded && q.Sync != nil && *q.Sync:
		return errors.New("--queue-sync is for the embedded queue; a broker has its own setting")
	case isEmbedded && q.AcceptOnly:
		return errors.New("--queue-accept-only needs a --queue that other nodes share")
	}
	return nil
}

// queueOptions returns the gateway's settings for queues. The broker is not opened until the
// gateway calls their Open function.
func (n *node) queueOptions(counters store.Store) gateway.Queues {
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
			_, isShared := counters.(store.Shared)
			if !isShared && n.Queue.Address != Embedded && !n.Queue.AcceptOnly {
				const warning = "the store is memory, so each node delivers at a queue's whole rate; " +
					"set --store to share it"
				n.events.Emit(slog.LevelWarn, event.QueueWarning, slog.String("warning", warning))
			}
			return b, nil
		},
	}
}

// mayHoldJobs reports whether the broker may hold jobs from before the node started. That is so for
// any external broker, and for the embedded one if its directory exists.
func (n *node) mayHoldJobs() bool {
	if strings.HasPrefix(n.Queue.Address, "nats:") || strings.HasPrefix(n.Queue.Address, "kafka:") {
		return true
	}
	_, err := os.Stat(n.queueDir())
	return n.Store.DataDir != "" && err == nil
}

func (n *node) queueDir() string { return filepath.Join(n.Store.DataDir, "queue") }

func (n *node) openBroker() (broker.Broker, error) {
	address := n.Queue.Address
	switch {
	case strings.HasPrefix(address, "nats:"):
		return natsbroker.Open(address, n.Store.Namespace)
	case strings.HasPrefix(address, "kafka:"):
		return kafkabroker.Open(address, n.Store.Namespace)
	case n.Store.DataDir == "":
		return nil, errors.New("the embedded queue needs a --data-dir")
	}
	return embeddedbroker.Open(embeddedbroker.Options{
		Dir:     n.queueDir(),
		NoSync:  n.Queue.Sync != nil && !*n.Queue.Sync,
		OnError: func(err error) { n.events.Emit(slog.LevelError, event.QueueWarning, slog.Any("error", err)) },
	})
}
