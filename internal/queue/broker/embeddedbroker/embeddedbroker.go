// Package embeddedbroker runs NATS JetStream inside the process, with no open port.
package embeddedbroker

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gofrs/flock"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/weirhq/weir/internal/base/atomicfile"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/queue/broker/natsbroker"
)

const (
	startTimeout = 10 * time.Minute
	// namespace is always the same, since the folder is one application's.
	namespace = "weir"
)

// Options configure a Broker.
type Options struct {
	Dir string
	// NoSync makes a queue's Sync do nothing, so that writes reach the disk only once a second.
	NoSync bool
	// OnError hears what the server has to say of its faults. It may be nil.
	OnError func(error)
}

const creationTime = 10 * time.Second

// Broker is a broker.Broker. It starts its server anew after a failed write, which JetStream does not get over by itself.
type Broker struct {
	Options
	client *natsbroker.Broker
	lock   *flock.Flock
	server atomic.Pointer[server.Server]
	// fault is why there is no server.
	fault atomic.Pointer[error]
	// roomy is when the disk was last seen to be far from full.
	roomy atomic.Pointer[time.Time]

	syncPath syncFunc
	// mu guards queues, which has each that was ever opened.
	mu     sync.Mutex
	queues map[string]*queueFiles

	stop     context.CancelFunc
	watching sync.WaitGroup
}

// Open succeeds on a full disk too, and starts when there is room.
func Open(options Options) (*Broker, error) { return open(options, syncToDisk) }

func open(options Options, syncPath syncFunc) (b *Broker, err error) {
	b = &Broker{
		Options:  options,
		lock:     flock.New(filepath.Join(options.Dir, "lock")),
		syncPath: syncPath,
		queues:   map[string]*queueFiles{},
	}
	if err := atomicfile.MakeFolder(b.Dir); err != nil {
		return nil, fmt.Errorf("create the queue's folder: %w", err)
	}
	if isOurs, err := b.lock.TryLock(); err != nil {
		return nil, fmt.Errorf("lock the queue's folder: %w", err)
	} else if !isOurs {
		return nil, fmt.Errorf(
			"another process has its queue in %s; processes share a queue through NATS or Kafka",
			b.Dir,
		)
	}
	if err := repair(b.Dir); err != nil {
		return nil, errors.Join(fmt.Errorf("recover the queue's folder: %w", err), b.lock.Unlock())
	}
	b.start()
	b.client, err = natsbroker.Connect("", namespace, 1, nats.InProcessServer(b))
	if err != nil {
		b.shutDown(err)
		return nil, errors.Join(err, b.lock.Unlock())
	}
	var ctx context.Context
	ctx, b.stop = context.WithCancel(context.Background())
	b.watching.Go(func() { b.watch(ctx) })
	return b, nil
}

func (b *Broker) watch(ctx context.Context) {
	last := ""
	since := time.Now()
	for sleep.For(ctx, time.Second) == nil {
		if err := b.sweep(); err != nil && b.OnError != nil {
			b.OnError(fmt.Errorf("sync the queue's files: %w", err))
		}
		s := b.server.Load()
		if s == nil {
			b.start()
			continue
		}
		fault := s.Healthz(&server.HealthzOptions{}).Error
		if fault != last {
			last, since = fault, time.Now()
		}
		// A stream that is being created has a folder before the server knows it, just as one that is damaged.
		if isNew := strings.HasSuffix(fault, "could not be recovered") &&
			time.Since(since) < creationTime; fault != "" &&
			!isNew {
			b.shutDown(errors.New(fault))
		}
	}
}

func (b *Broker) start() {
	// Recovery writes too, and must not meet a full disk half way.
	if err := probe(b.Dir); err != nil {
		b.fault.Store(&err)
		return
	}
	s, err := server.NewServer(&server.Options{
		ServerName:             "weir",
		DontListen:             true,
		NoSigs:                 true,
		JetStream:              true,
		StoreDir:               b.Dir,
		DisableJetStreamBanner: true,
		// A limit would refuse the results too, and then nothing could drain. Append keeps room for them.
		JetStreamMaxStore:  1 << 60,
		JetStreamMaxMemory: 1 << 20,
		SyncInterval:       time.Second,
		MaxPending:         256 << 20,
	})
	if err != nil {
		b.fault.Store(&err)
		return
	}
	log := &logger{onError: b.OnError}
	s.SetLogger(log, false, false)
	s.Start()
	b.server.Store(s)
	if log.fatal.Load() != nil {
		b.shutDown(*log.fatal.Load())
	} else if !s.ReadyForConnections(startTimeout) {
		b.shutDown(errors.New("JetStream did not start"))
	}
}

func (b *Broker) shutDown(cause error) {
	b.fault.Store(&cause)
	if s := b.server.Swap(nil); s != nil {
		s.Shutdown()
		s.WaitForShutdown()
	}
}

// InProcessConn is how the client finds each new server.
func (b *Broker) InProcessConn() (net.Conn, error) {
	if s := b.server.Load(); s != nil {
		return s.InProcessConn()
	}
	return nil, *b.fault.Load()
}

// List implements broker.Broker.
func (b *Broker) List(ctx context.Context, start string) (map[string]broker.Lives, error) {
	return b.client.List(ctx, start)
}

// Close implements broker.Broker.
func (b *Broker) Close() {
	b.stop()
	b.watching.Wait()
	b.client.Close()
	b.shutDown(net.ErrClosed)
	// Once every block is synced, the links would only double the size of a backup.
	if b.sweep() == nil {
		_ = os.RemoveAll(filepath.Join(b.Dir, linksDir)) // the next start removes what is left
	}
	_ = b.lock.Unlock() // it ends with the process in any case
}

// logger keeps a fatal error from ending the process.
type logger struct {
	onError func(error)
	fatal   atomic.Pointer[error]
}

func (l *logger) Fatalf(format string, v ...any) { l.fatal.Store(new(fmt.Errorf(format, v...))) }

func (l *logger) Errorf(format string, v ...any) {
	if l.onError != nil {
		l.onError(fmt.Errorf(format, v...))
	}
}

func (*logger) Warnf(string, ...any)   {}
func (*logger) Noticef(string, ...any) {}
func (*logger) Debugf(string, ...any)  {}
func (*logger) Tracef(string, ...any)  {}
