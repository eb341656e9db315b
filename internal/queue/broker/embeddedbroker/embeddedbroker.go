// Package embeddedbroker is a broker that needs no outside service. It runs NATS JetStream inside
// the process, with no open port, and talks to it through package natsbroker.
//
// embeddedbroker.go starts and watches the server, queue.go wraps its queues, and disk.go checks
// for free space. files.go syncs JetStream's files to disk, groupsync.go lets concurrent callers
// share those syncs, and recover.go repairs the files after a power cut.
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
	// namespace is fixed, since the folder belongs to a single application.
	namespace = "weir"
)

// Options configure a Broker.
type Options struct {
	// Dir is the folder for the queues' files. It is created if it is missing.
	Dir string
	// NoSync makes a queue's Sync do nothing, so that writes reach the disk only once a second.
	NoSync bool
	// OnError, if not nil, is called with the server's errors and those of background syncs.
	OnError func(error)
}

// creationTime is how long a stream may take to be created before it counts as damaged.
const creationTime = 10 * time.Second

// Broker implements broker.Broker with a JetStream server inside the process. It restarts the
// server after a failed write, from which JetStream does not recover by itself. It is safe for
// concurrent use.
type Broker struct {
	Options
	client *natsbroker.Broker
	lock   *flock.Flock
	// server is nil while no server is running.
	server atomic.Pointer[server.Server]
	// fault is the reason why no server is running.
	fault atomic.Pointer[error]
	// lastAmpleSpace is when the disk was last seen to be far from full.
	lastAmpleSpace atomic.Pointer[time.Time]

	syncPath syncFunc
	// mu guards queues, which holds every queue that was ever opened.
	mu     sync.Mutex
	queues map[string]*queueFiles

	stop     context.CancelFunc
	watching sync.WaitGroup
}

// Open locks the folder, repairs any damage from a power cut, and blocks until the server has
// recovered its streams. It returns an error if another process holds the folder. It succeeds even
// if the disk is full, and then starts the server once there is space.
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
	isOurs, err := b.lock.TryLock()
	if err != nil {
		return nil, fmt.Errorf("lock the queue's folder: %w", err)
	}
	if !isOurs {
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

// watch runs once a second until ctx ends. It syncs compacted blocks, stops a server that is
// unhealthy, and starts one if none is running.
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
			last = fault
			since = time.Now()
		}
		if needsRestart(fault, time.Since(since)) {
			b.shutDown(errors.New(fault))
		}
	}
}

// needsRestart reports whether the error of the server's health check, which has been the same for
// that long, means that the server must be stopped.
func needsRestart(fault string, lasted time.Duration) bool {
	switch {
	case strings.HasPrefix(fault, "failed to be ready for connections"):
		// The check gives itself a millisecond for this, which a busy machine can miss. start has
		// already seen the server ready.
		return false
	case strings.HasSuffix(fault, "could not be recovered"):
		// A stream that is being created has a folder before the server knows of it. That looks the
		// same as a damaged stream, so this fault is tolerated for a while.
		return lasted >= creationTime
	}
	return fault != ""
}

// start starts a server and waits until it is ready. If that fails, it records the cause in
// b.fault.
func (b *Broker) start() {
	// JetStream writes while it recovers, and must not run into a full disk halfway.
	if err := probeDisk(b.Dir); err != nil {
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
		// The store has no practical limit. A limit would also refuse the jobs' results, and then
		// the queue could not drain. Append leaves disk space for the results instead.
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

// shutDown stops the server, if one is running, and records the cause in b.fault.
func (b *Broker) shutDown(cause error) {
	b.fault.Store(&cause)
	if s := b.server.Swap(nil); s != nil {
		s.Shutdown()
		s.WaitForShutdown()
	}
}

// InProcessConn returns a connection to the current server, or the reason why none is running. The
// NATS client calls it each time it reconnects.
func (b *Broker) InProcessConn() (net.Conn, error) {
	if s := b.server.Load(); s != nil {
		return s.InProcessConn()
	}
	return nil, *b.fault.Load()
}

// List returns the stored queues whose names begin with start, as broker.Broker describes.
func (b *Broker) List(ctx context.Context, start string) (map[string]broker.Retentions, error) {
	return b.client.List(ctx, start)
}

// Close stops the server, syncs its files, and unlocks the folder. It blocks until all that is
// done.
func (b *Broker) Close() {
	b.stop()
	b.watching.Wait()
	b.client.Close()
	b.shutDown(net.ErrClosed)
	// Once every block is synced, the hard links would only double the size of a backup.
	if b.sweep() == nil {
		_ = os.RemoveAll(filepath.Join(b.Dir, linksDir)) // the next start removes what is left
	}
	_ = b.lock.Unlock() // the lock ends with the process in any case
}

// logger receives the server's log. It records a fatal error instead of ending the process.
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
