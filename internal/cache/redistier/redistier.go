// Package redistier is the shared level of caches, in Redis or Valkey.
package redistier

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/base/redisconn"
	"github.com/weirhq/weir/internal/base/sleep"
)

// DefaultTimeout bounds a call.
const DefaultTimeout = 250 * time.Millisecond

const (
	beatEvery   = 500 * time.Millisecond
	redialPause = 100 * time.Millisecond
	// startPatience is how long Open waits to learn whether its URL is right.
	startPatience = time.Second
	// maxCalls keeps below the client's ring, whose callers ignore their contexts once it is full.
	maxCalls = 512
)

var (
	errDown = errors.New("no connection to Redis")
	errDeaf = errors.New("no message from Redis, not even this node's own")
)

// Options configure a Tier. Only URL and Namespace are required.
type Options struct {
	URL, Namespace string
	Timeout        time.Duration
	// Dedicated says that this Redis is for caches alone, so that they need leave no room in it.
	Dedicated bool
	// CountersURL, if any, has Dedicated hold only while the servers there prove to be others.
	CountersURL string
	// OnHealth hears why the connection was lost or cannot be made, and nil when it is back.
	OnHealth func(error)
}

// Tier implements tiers.Shared.
type Tier struct {
	Options
	client rueidis.ClientOption
	// counters is nil without a CountersURL.
	counters *rueidis.ClientOption
	// prefix starts every key, and names the channel. Its number is the version of their format.
	prefix  string
	scripts scripts
	breaker *breaker.Breaker
	calls   chan struct{}
	// evicting is held by the one call that is making room.
	evicting chan struct{}
	// link is nil unless the node hears the channel.
	link atomic.Pointer[link]

	mu    sync.Mutex
	parts []*part

	stop    context.CancelFunc
	running sync.WaitGroup
}

// link is one unbroken subscription, and the client that has it.
type link struct {
	rueidis.Client
	id  string
	end context.CancelCauseFunc
	// room is nil until surveyed is closed.
	room     atomic.Pointer[room]
	surveyed chan struct{}
}

// Open fails if Redis refuses the account. It succeeds if Redis is down, and connects when it can.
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
	t.client.ConnWriteTimeout = t.deafAfter()
	t.evicting = make(chan struct{}, 1)
	if options.CountersURL != "" {
		counters, _, err := redisconn.ParseURL(options.CountersURL)
		if err != nil {
			return nil, fmt.Errorf("store URL: %w", err)
		}
		t.counters = new(redisconn.Tune(counters))
	}
	t.breaker, err = breaker.New(
		breaker.Options{
			MinCalls:     4,
			Window:       time.Second,
			OpenFor:      beatEvery / 2,
			Probes:       1,
			ProbeTimeout: t.deafAfter(),
		},
	)
	if err != nil {
		return nil, err
	}
	var ctx context.Context
	ctx, t.stop = context.WithCancel(context.Background())
	first := make(chan error, 1)
	t.running.Go(func() { t.keepLinked(ctx, first) })
	select {
	case err = <-first:
	case <-time.After(max(startPatience, t.Timeout)):
	}
	if wrong := redisconn.Misconfiguration(err); wrong != nil {
		t.Close()
		return nil, fmt.Errorf("the cache's Redis: %w", wrong)
	}
	return t, nil
}

// Close comes after that of the caches and filters.
func (t *Tier) Close() {
	t.stop()
	t.running.Wait()
}

// Up reports whether the node is connected.
func (t *Tier) Up() bool { return t.link.Load() != nil }

func (t *Tier) deafAfter() time.Duration { return max(redisconn.StuckAfter, t.Timeout) }

func (t *Tier) keepLinked(ctx context.Context, first chan<- error) {
	failing := false
	note := func(err error) {
		select {
		case first <- err:
		default:
		}
		if ctx.Err() == nil && failing != (err != nil) && t.OnHealth != nil {
			t.OnHealth(err)
		}
		failing = err != nil
	}
	for ; ctx.Err() == nil; _ = sleep.For(ctx, redialPause) {
		note(t.holdLink(ctx, func() { note(nil) }))
	}
}

// holdLink proves the subscription by hearing the node's own messages, and returns when it cannot.
func (t *Tier) holdLink(ctx context.Context, onUp func()) error {
	client, err := redisconn.Dial(t.client)
	if err != nil {
		return err
	}
	defer client.Close()
	var listening sync.WaitGroup
	defer listening.Wait()
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	defer t.link.Store(nil)
	l := &link{Client: client, id: rand.Text(), end: end, surveyed: make(chan struct{})}
	t.running.Go(func() { t.keepSurveying(ctx, l) })
	if client.Mode() == rueidis.ClientModeCluster {
		t.running.Go(func() { t.watchShards(ctx, l) })
	}
	// What broke the last link may have been a failover or a restart.
	t.announceRevert()
	heard := make(chan struct{}, 1)
	deaf := time.AfterFunc(t.deafAfter(), func() { end(errDeaf) })
	defer deaf.Stop()
	own := t.prefix + ":" + l.id
	listening.Go(func() {
		end(
			cmp.Or(
				client.Receive(
					ctx,
					client.B().Subscribe().Channel(t.prefix, own).Build(),
					func(m rueidis.PubSubMessage) {
						if m.Channel == t.prefix {
							t.hear(m.Message)
						} else {
							deaf.Reset(t.deafAfter())
							if len(heard) == 0 {
								heard <- struct{}{}
							}
						}
					},
				),
				errDown,
			),
		)
	})
	for pause := time.Millisecond; ctx.Err() == nil; _ = sleep.For(ctx, pause) {
		if err := t.scripts.beat.Exec(ctx, client, []string{own}, nil).Error(); err != nil {
			end(err)
		}
		pause = min(2*pause, beatEvery)
		if len(heard) > 0 {
			isNew := t.link.Swap(l) == nil
			for _, p := range t.partsNamed("") {
				p.refresh(ctx)
			}
			pause = beatEvery
			if isNew {
				onUp()
			}
		}
	}
	return context.Cause(ctx)
}

// partsNamed gives all for no name.
func (t *Tier) partsNamed(name string) (parts []*part) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, p := range t.parts {
		if name == "" || p.name == name {
			parts = append(parts, p)
		}
	}
	return parts
}

// hear takes a message, which is stored data: a verb, the sender, the cache and any key, with spaces between.
func (t *Tier) hear(message string) {
	words := strings.SplitN(message, " ", 4)
	if len(words) < 4 {
		return
	}
	for _, p := range t.partsNamed(words[2]) {
		switch {
		case p.id == words[1]:
		case words[0] == "delete":
			p.listener.Deleted(words[3])
		default:
			p.doubt()
		}
	}
}

// call bounds one in time and number, and makes none while they keep failing.
func (t *Tier) call(ctx context.Context, do func(context.Context, *link) error) error {
	l := t.link.Load()
	if l == nil {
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
		err := do(ctx, l)
		if redisconn.CodeOf(err) == "READONLY" {
			l.end(err) // the address may by now lead to a new primary
		}
		return err
	})
}

// run gives a script's answer, which is always a list of texts.
func (t *Tier) run(
	ctx context.Context,
	script *rueidis.Lua,
	keys []string,
	args ...string,
) (answer []string, err error) {
	err = t.call(ctx, func(ctx context.Context, l *link) (err error) {
		answer, err = script.Exec(ctx, l.Client, keys, args).AsStrSlice()
		return err
	})
	return answer, err
}
