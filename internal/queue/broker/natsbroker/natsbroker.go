// Package natsbroker stores queues in NATS JetStream. A queue's FIFO queue is a work-queue stream
// with one durable consumer. Each of its tables is a stream with one subject for each key.
//
// natsbroker.go connects and lists queues, queue.go creates the streams and implements the FIFO
// queue, receiver.go consumes it, and table.go implements the tables.
package natsbroker

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weirhq/weir/internal/queue/broker"
)

// Broker implements broker.Broker on one connection to NATS. It reconnects by itself, and is safe
// for concurrent use.
type Broker struct {
	conn      *nats.Conn
	js        jetstream.JetStream
	namespace string
	replicas  int
	catalog   broker.Catalog
	// lost is the reason why the connection last ended or could not be made.
	lost atomic.Pointer[error]
}

// Open parses the URL, and blocks for one attempt to connect. It returns an error if the URL is
// invalid, or a server rejects the credentials or has an untrusted certificate. If no server
// responds, Open succeeds and connects in the background.
func Open(url, namespace string) (*Broker, error) {
	a, err := broker.ParseAddress(url, "nats", "4222", "creds")
	if err != nil {
		return nil, err
	}
	var options []nats.Option
	if password, hasPassword := a.User.Password(); hasPassword {
		options = append(options, nats.UserInfo(a.User.Username(), password))
	} else if a.User != nil {
		options = append(options, nats.Token(a.User.Username()))
	}
	if file := a.Options.Get("creds"); file != "" {
		options = append(options, nats.UserCredentials(file))
	}
	if a.TLS != nil {
		options = append(options, nats.Secure(a.TLS))
	}
	hosts := strings.Join(a.Hosts, ",")
	trial, err := nats.Connect(hosts, options...)
	trial.Close()
	if errors.Is(err, nats.ErrAuthorization) || errors.Is(err, nats.ErrSecureConnWanted) ||
		errors.As(err, new(*tls.CertificateVerificationError)) {
		return nil, fmt.Errorf("connect to NATS: %w", err)
	}
	return Connect(hosts, namespace, a.Replicas, options...)
}

// Connect returns a broker for a comma-separated list of hosts, and keeps trying to connect in the
// background if they are down. replicas applies to new streams; 0 means three in a cluster, and
// otherwise one.
func Connect(hosts, namespace string, replicas int, options ...nats.Option) (b *Broker, err error) {
	b = &Broker{namespace: namespace, replicas: replicas}
	noteLoss := func(_ *nats.Conn, err error) {
		if err != nil {
			b.lost.Store(&err)
		}
	}
	b.conn, err = nats.Connect(hosts, append(
		options,
		nats.Name("weir"),
		nats.RetryOnFailedConnect(true),
		nats.MaxReconnects(-1),
		nats.IgnoreAuthErrorAbort(),
		nats.ReconnectWait(250*time.Millisecond),
		nats.PingInterval(2*time.Second),
		nats.MaxPingsOutstanding(3),
		nats.FlusherTimeout(5*time.Second),
		// Nothing is buffered while disconnected: a write that failed during an outage must not be
		// sent after it.
		nats.ReconnectBufSize(-1),
		nats.DisconnectErrHandler(noteLoss),
		nats.ReconnectErrHandler(noteLoss),
		nats.ErrorHandler(func(conn *nats.Conn, _ *nats.Subscription, err error) { noteLoss(conn, err) }),
	)...)
	if err != nil {
		return nil, fmt.Errorf("connect to NATS: %w", err)
	}
	b.js, err = jetstream.New(b.conn)
	return b, err
}

// checkConnection returns an error, with the last known cause, if NATS is not connected.
func (b *Broker) checkConnection() error {
	if b.conn.IsConnected() {
		return nil
	}
	if cause := b.lost.Load(); cause != nil {
		return fmt.Errorf("there is no connection to NATS: %w", *cause)
	}
	return errors.New("there is no connection to NATS")
}

// Queue returns a handle on the named queue. It does no I/O.
func (b *Broker) Queue(name string) broker.Queue {
	q := &queue{Broker: b, prefix: broker.Prefix(b.namespace, name)}
	for name := range broker.Tables {
		q.tables[name] = &table{
			stream: stream{
				js:      b.js,
				name:    q.prefix + "-" + name.String(),
				subject: q.prefix + "." + name.String() + ".",
			},
		}
	}
	q.jobs = stream{js: b.js, name: q.prefix + "-jobs", subject: q.prefix + ".jobs"}
	return q
}

// List returns the stored queues whose names begin with start, as broker.Broker describes.
func (b *Broker) List(ctx context.Context, start string) (map[string]broker.Retentions, error) {
	if err := b.checkConnection(); err != nil {
		return nil, err
	}
	streams := map[string]bool{}
	lister := b.js.StreamNames(ctx)
	for name := range lister.Name() {
		streams[name] = true
	}
	if err := lister.Err(); err != nil {
		return nil, fmt.Errorf("list the streams: %w", err)
	}
	queues := map[string]broker.Retentions{}
	for _, name := range b.catalog.Queues(b.namespace, start, streams) {
		var retentions broker.Retentions
		for table := range broker.Tables {
			stream, err := b.js.Stream(ctx, broker.Prefix(b.namespace, name)+"-"+table.String())
			if err != nil {
				return nil, fmt.Errorf("read the settings of %s: %w", name, err)
			}
			retentions[table] = stream.CachedInfo().Config.MaxAge
		}
		queues[name] = retentions
	}
	return queues, nil
}

// Close waits up to a second for the last acknowledgements to be sent, and closes the connection.
func (b *Broker) Close() {
	if b.conn.IsConnected() {
		_ = b.conn.FlushTimeout(time.Second) // an entry whose acknowledgement is lost is delivered again
	}
	b.conn.Close()
}
