package cli

import (
	"github.com/spf13/pflag"

	"github.com/weirhq/weir/internal/server"
)

func addQueueFlags(f *pflag.FlagSet, queue *server.Queue) {
	f.StringVar(&queue.Address, "queue", server.Embedded, "where the gateway's queues are: embedded, or a nats:// or kafka:// `URL`")
	f.BoolVar(&queue.SyncAlways, "queue-sync", false, "sync the embedded queue to the disk before each 202, not each second")
	f.BoolVar(&queue.AcceptOnly, "queue-accept-only", false, "accept requests for a shared queue, and leave their delivery to other nodes")
}
