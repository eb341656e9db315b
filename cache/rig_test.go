package cache_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/cache"
	"github.com/weirhq/weir/cache/rediscache"
	"github.com/weirhq/weir/internal/testenv"
)

// origin is a database whose reads can be held up after they have their value.
type origin struct {
	values    sync.Map
	loads     atomic.Int64
	down      atomic.Bool
	afterRead atomic.Pointer[func(context.Context)]
}

var errDown = errors.New("the database is down")

func (o *origin) load(ctx context.Context, key string) (string, error) {
	value, ok := o.values.Load(key)
	hook := o.afterRead.Load()
	o.loads.Add(1)
	if hook != nil {
		(*hook)(ctx)
	}
	if o.down.Load() {
		return "", errDown
	}
	if !ok {
		return "", cache.ErrNotFound
	}
	return value.(string), nil
}

// hold keeps the loads that begin from now on waiting, until release.
func (o *origin) hold() (release func()) {
	released := make(chan struct{})
	o.afterRead.Store(new(func(ctx context.Context) {
		select {
		case <-released:
		case <-ctx.Done():
		}
	}))
	return sync.OnceFunc(func() { o.afterRead.Store(nil); close(released) })
}

type node struct {
	*cache.Cache[string]
	t *testing.T
}

func (o *origin) cache(t *testing.T, options cache.Options[string]) node {
	t.Helper()
	options.Name, options.Load, options.LoadTimeout = "things", o.load, time.Minute
	if options.TTL == 0 {
		options.TTL = time.Hour
	}
	c, err := cache.New(options)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	return node{c, t}
}

type store struct {
	*rediscache.Store
	down *atomic.Bool
}

func connect(t *testing.T, url string, timeout time.Duration) store {
	t.Helper()
	down := &atomic.Bool{}
	s, err := rediscache.Open(rediscache.Options{URL: url, Timeout: timeout, OnHealth: func(err error) { down.Store(err != nil) }})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	return store{s, down}
}

// patient is a timeout that a busy machine does not reach.
const patient = 20 * time.Second

func (o *origin) fleet(t *testing.T, url string, size int) (nodes []node) {
	for range size {
		nodes = append(nodes, o.cache(t, cache.Options[string]{Shared: connect(t, url, patient)}))
	}
	return nodes
}

func (n node) get(key string) string {
	value, err := n.Get(n.t.Context(), key)
	if err != nil {
		return err.Error()
	}
	return value
}

func (n node) await(key, want string) {
	n.t.Helper()
	testenv.Eventually(n.t, key+" to be "+want, func() bool { return n.get(key) == want })
}
