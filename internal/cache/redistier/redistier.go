// Package redistier implements the shared tier of caches and filters on Redis or Valkey.
//
// redistier.go opens the tier and makes calls. connection.go keeps the subscription through which
// nodes tell each other of deletes, and failover.go detects lost writes on a Cluster. remote.go
// stores one cache's values, and additions.go a filter's added ids, with the Lua in scripts.go.
//
// The caches may share a server with the limiter's counters, and must never crowd those out.
// room.go works out how much memory the caches may use, ledger.go evicts values to stay within that
// amount, and counters.go finds out whether the server is shared.
package redistier

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/base/redisconn"
)

// DefaultTimeout is the default time limit for one call to Redis.
const DefaultTimeout = 250 * time.Millisecond

const (
	heartbeatEvery = 500 * time.Millisecond
	redialPause    = 100 * time.Millisecond
	// firstConnectWait is how long Open waits for the first attempt to connect, which shows whether
	// the URL is right.
	firstConnectWait = time.Second
	// maxCalls bounds the calls in flight. It is below the size of the client's ring buffer,
	// because callers ignore their contexts once that buffer is full.
	maxCalls = 512
)

var (
	errDown        = errors.New("no connection to Redis")
	errNoHeartbeat = errors.New("no message from Redis, not even this node's own")
)

// Options configure a Tier. Only URL and Namespace are required.
type Options struct {
	// URL is the address of Redis.
	URL string
	// Namespace is the prefix of every key.
	Namespace string
	// Timeout bounds each call to Redis. The default is DefaultTimeout.
	Timeout time.Duration
	// Dedicated declares that this Redis holds only caches, which then need not leave memory free
	// in it.
	Dedicated bool
	// CountersURL is the address of the limiter's Redis, if there is one. Dedicated then applies
	// only while the servers at the two URLs are known to be different.
	CountersURL string
	// OnHealth, if not nil, is called with the cause when the connection is lost or cannot be made,
	// and with nil when it is restored.
	OnHealth func(error)
}

// Tier is a connection to Redis that implements tiers.Shared for any number of caches and filters.
// It reconnects by itself, and is safe for concurrent use.
type Tier struct {
	Options
	client rueidis.ClientOption
	// counters configures a client of the limiter's Redis. It is nil without a CountersURL.
	counters *rueidis.ClientOption
	// prefix starts every key, and is the name of the channel for deletes. The number in it is the
	// version of the stored format.
	prefix  string
	scripts scripts
	breaker *breaker.Breaker
	// calls is a semaphore for the calls in flight.
	calls chan struct{}
	// evicting is a lock, which is held by the one call that is making room.
	evicting chan struct{}
	// conn is the current connection. It is nil unless the subscription is known to work.
	conn atomic.Pointer[connection]

	mu      sync.Mutex
	remotes []*remote

	stop    context.CancelFunc
	running sync.WaitGroup
}

// Open connects to Redis, and waits briefly for the first attempt. It returns an error if the
// options are invalid or Redis rejects the credentials. If Redis is merely down, Open succeeds and
// the Tier connects in the background.
func Open(options Options) (*Tier, error) {
	client, _, err := redisconn.ParseURL(options.URL)
	if err != nil {
		return nil, fmt.Errorf("cache URL: %w", err)
	}
	if err := redisconn.CheckNamespace(options.Namespace); err != nil {
		return nil, err
	}
	options.Timeout = cmp.Or(options.Timeout, DefaultTimeout)
	t := &Tier{
		Options: options,
		client:  redisconn.Tune(client),
		prefix:  options.Namespace + ":cache:1",
		scripts: newScripts(),
		calls:   make(chan struct{}, maxCalls),
	}
	t.client.ConnWriteTimeout = t.heartbeatTimeout()
	t.evicting = make(chan struct{}, 1)
	if options.CountersURL != "" {
		counters, _, err := redisconn.ParseURL(options.CountersURL)
		if err != nil {
			return nil, fmt.Errorf("store URL: %w", err)
		}
		t.counters = new(redisconn.Tune(counters))
	}
	t.breaker, err = breaker.New(breaker.Options{
		MinCalls:     4,
		Window:       time.Second,
		OpenFor:      heartbeatEvery / 2,
		Probes:       1,
		ProbeTimeout: t.heartbeatTimeout(),
	})
	if err != nil {
		return nil, err
	}
	var ctx context.Context
	ctx, t.stop = context.WithCancel(context.Background())
	first := make(chan error, 1)
	t.running.Go(func() { t.connectLoop(ctx, first) })
	select {
	case err = <-first:
	case <-time.After(max(firstConnectWait, t.Timeout)):
	}
	if wrong := redisconn.Misconfiguration(err); wrong != nil {
		t.Close()
		return nil, fmt.Errorf("the cache's Redis: %w", wrong)
	}
	return t, nil
}

// Close closes the connection, and waits for the Tier's goroutines to end. Close the caches and
// filters that use the Tier first.
func (t *Tier) Close() {
	t.stop()
	t.running.Wait()
}

// Up reports whether the node is connected to Redis. It does no I/O.
func (t *Tier) Up() bool { return t.conn.Load() != nil }

// call runs do on the current connection, within the timeout and the limit on calls in flight. It
// fails at once if there is no connection, or if the circuit breaker is open.
func (t *Tier) call(ctx context.Context, do func(context.Context, *connection) error) error {
	conn := t.conn.Load()
	if conn == nil {
		return errDown
	}
	return t.breaker.Do(ctx, func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, t.Timeout)
		defer cancel()
		select {
		case t.calls <- struct{}{}:
			defer func() { <-t.calls }()
		case <-ctx.Done():
			return ctx.Err()
		}
		err := do(ctx, conn)
		if redisconn.ErrorCode(err) == "READONLY" {
			conn.end(err) // reconnect, since the address may now lead to a new primary
		}
		return err
	})
}

// run runs a script through call, and returns its reply, which is always a list of strings.
func (t *Tier) run(
	ctx context.Context,
	script *rueidis.Lua,
	keys []string,
	args ...string,
) (reply []string, err error) {
	err = t.call(ctx, func(ctx context.Context, conn *connection) (err error) {
		reply, err = script.Exec(ctx, conn.Client, keys, args).AsStrSlice()
		return err
	})
	return reply, err
}
