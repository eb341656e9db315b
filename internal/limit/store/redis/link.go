package redis

import (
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

// link is a client that need not exist yet, since a node starts while Redis is down.
type link struct {
	option  rueidis.ClientOption
	current atomic.Pointer[rueidis.Client]

	mu      sync.Mutex
	dialled time.Time
	err     error
	closing sync.WaitGroup
}

func newLink(option rueidis.ClientOption) *link { return &link{option: redisconn.Tune(option)} }

func (l *link) client() (rueidis.Client, error) {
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
		l.err = store.NotApplied(
			fmt.Errorf("connect to Redis at %s: %w", strings.Join(l.option.InitAddress, ", "), err),
		)
		return nil, l.err
	}
	l.current.Store(&client)
	return client, nil
}

// redial drops the connections, since the address may by now lead to a new primary.
func (l *link) redial() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if time.Since(l.dialled) > redisconn.RefreshEvery/2 {
		l.drop()
	}
}

func (l *link) drop() {
	if client := l.current.Swap(nil); client != nil {
		l.closing.Go((*client).Close)
	}
}

func (l *link) close() {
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
		redisconn.IsPassing(redisconn.CodeOf(err))
}
