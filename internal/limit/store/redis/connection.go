package redis

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/internal/base/redisconn"
	"github.com/weirhq/weir/internal/limit/store"
)

// connection holds the Redis client, and creates it on demand, since a node may start while Redis
// is down. It is safe for concurrent use.
type connection struct {
	option  rueidis.ClientOption
	current atomic.Pointer[rueidis.Client]
	// dial makes a connection, and dials counts those that the client has made. A direct connection
	// that is older than one of the client's may lead to a server that the address no longer names.
	dial  func(context.Context, string, *net.Dialer, *tls.Config) (net.Conn, error)
	dials atomic.Int64

	mu      sync.Mutex
	dialled time.Time
	err     error
	closing sync.WaitGroup
}

func newConnection(option rueidis.ClientOption) *connection {
	l := &connection{option: redisconn.Tune(option), dial: option.DialCtxFn}
	if l.dial == nil {
		l.dial = func(ctx context.Context, address string, dialer *net.Dialer, _ *tls.Config) (net.Conn, error) {
			return dialer.DialContext(ctx, "tcp", address)
		}
	}
	l.option.DialCtxFn = l.dialForClient
	return l
}

func (l *connection) dialForClient(
	ctx context.Context,
	address string,
	dialer *net.Dialer,
	config *tls.Config,
) (net.Conn, error) {
	socket, err := l.dial(ctx, address, dialer, config)
	if err == nil {
		l.dials.Add(1)
	}
	return socket, err
}

// soleAddress returns the address of the server to which a client that is not a Cluster's sends its
// calls now.
func (l *connection) soleAddress(client rueidis.Client) string {
	if client.Mode() == rueidis.ClientModeSentinel {
		for address := range client.Nodes() {
			return address
		}
	}
	return l.option.InitAddress[0]
}

// client returns the client, and blocks to connect if there is none. After a failed attempt, it
// returns the same error for probePause without trying again.
func (l *connection) client() (rueidis.Client, error) {
	if client := l.current.Load(); client != nil {
		return *client, nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if client := l.current.Load(); client != nil {
		return *client, nil
	}
	if errors.Is(l.err, errClosed) || l.err != nil && time.Since(l.dialled) < probePause {
		return nil, l.err
	}
	client, err := redisconn.Dial(l.option)
	l.dialled = time.Now()
	l.err = nil
	if err != nil {
		addresses := strings.Join(l.option.InitAddress, ", ")
		l.err = store.NotApplied(fmt.Errorf("connect to Redis at %s: %w", addresses, err))
		return nil, l.err
	}
	l.current.Store(&client)
	return client, nil
}

// redial drops the client unless it is new, since the address may by now lead to a new primary.
func (l *connection) redial() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if time.Since(l.dialled) > redisconn.RefreshEvery/2 {
		l.drop()
	}
}

// drop closes the client in the background. The caller holds the lock.
func (l *connection) drop() {
	if client := l.current.Swap(nil); client != nil {
		l.closing.Go((*client).Close)
	}
}

func (l *connection) close() {
	l.mu.Lock()
	l.err = store.NotApplied(errClosed)
	l.drop()
	l.mu.Unlock()
	l.closing.Wait()
}

// wasNotApplied reports whether a failed call is certain to have changed nothing.
func wasNotApplied(err error) bool {
	failure, isNetwork := errors.AsType[*net.OpError](err)
	return isNetwork && failure.Op == "dial" || errors.Is(err, rueidis.ErrNoSlot) ||
		redisconn.IsTransient(redisconn.ErrorCode(err))
}
