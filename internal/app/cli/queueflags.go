package cli

import (
	"strconv"

	"github.com/spf13/pflag"

	"github.com/weirhq/weir/internal/app/server"
)

func addQueueFlags(f *pflag.FlagSet, queue *server.Queue) {
	f.StringVar(&queue.Address, "queue", server.Embedded,
		"the broker for the gateway's queues: embedded, or a nats:// or kafka:// `URL`")
	sync := f.VarPF(syncFlag{queue}, "queue-sync", "",
		"write the embedded queue to disk before each 202 response; with =false, only once a second")
	sync.NoOptDefVal = "true"
	f.BoolVar(&queue.AcceptOnly, "queue-accept-only", false,
		"accept requests for a shared queue, and leave their delivery to other nodes")
}

// syncFlag is --queue-sync, which is true by default. It records whether it was given, since only
// the embedded queue can obey it.
type syncFlag struct{ queue *server.Queue }

func (f syncFlag) Type() string { return "bool" }

func (f syncFlag) String() string { return strconv.FormatBool(f.queue.Sync == nil || *f.queue.Sync) }

func (f syncFlag) Set(text string) error {
	isOn, err := strconv.ParseBool(text)
	f.queue.Sync = &isOn
	return err
}
