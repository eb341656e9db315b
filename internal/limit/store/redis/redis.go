// Package redis keeps counters in Redis or Valkey. Steps that arrive while a
// script call is in flight ride the next one together.
package redis

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/internal/base/journal"
	"github.com/weirhq/weir/internal/base/redisconn"
	"github.com/weirhq/weir/internal/limit/store"
)

// Defaults of Options.
const (
	DefaultNamespace = "weir"
	DefaultTimeout   = 100 * time.Millisecond
	DefaultMaxKeys   = 2_000_000
)

const (
	// startPatience is how long Open waits to learn whether its URL is right.
	startPatience = time.Second
	// keySlack is how long a key outlives its counters, so that its TTL need
	// not move with every charge.
	keySlack = 2 * time.Second
)

var (
	errTimeout = errors.New("no answer from Redis within the store timeout")
	errClosed  = errors.New("the store is closed")
)

// Options configure a Store. Only URL is required.
type Options struct {
	// URL is one that docs/operations/stores.md describes.
	URL       string
	Namespace string
	// Timeout bounds every step, its time in the queue included.
	Timeout time.Duration
	// OnWarning hears of a setting of Redis that can lose counters.
	OnWarning func(string)
	// DataDir, if given, keeps the node's copy of the budgets' counters across restarts.
	DataDir string
	// OnSaveError hears of a failed save there. The next one is tried within a second.
	OnSaveError func(error)
	// SaveGate, if set, holds back all saves until it is opened.
	SaveGate *journal.Gate
	// MaxKeys caps that copy, and is DefaultMaxKeys unless set.
	MaxKeys int
	// Clock replaces the clock of Redis in tests, in microseconds since the epoch.
	Clock func() int64
}

// Store is a store.Shared in Redis.
type Store struct {
	link      *link
	script    *rueidis.Lua
	lanes     []*lane
	namespace string
	timeout   time.Duration
	clock     func() int64
	slack     time.Duration
	// skew is the store's clock less the node's. It only chooses which calendar
	// edges to send.
	skew   atomic.Int64
	health health
	*budgets

	stop             context.CancelFunc
	beating, running sync.WaitGroup
}

// Open fails if Redis refuses the account or the script. It succeeds if Redis is
// down, and connects when it can.
func Open(options Options) (*Store, error) {
	s := &Store{
		script:    stepsScript(),
		namespace: cmp.Or(options.Namespace, DefaultNamespace),
		timeout:   cmp.Or(options.Timeout, DefaultTimeout),
		clock:     options.Clock,
		slack:     keySlack,
	}
	if err := redisconn.CheckNamespace(s.namespace); err != nil {
		return nil, err
	}
	option, isCluster, err := redisconn.ParseURL(options.URL)
	if err != nil {
		return nil, fmt.Errorf("store URL: %w", err)
	}
	s.link = newLink(option)
	if s.clock != nil {
		s.slack = time.Minute // TTLs run on while a test's clock stands still
	}
	s.health.down = map[int]error{}
	s.health.returned = make(chan struct{}, 1)
	s.health.current.Store(&store.Health{})
	s.lanes = make([]*lane, 1)
	if isCluster {
		s.lanes = make([]*lane, shardCount)
	}
	for i := range s.lanes {
		s.lanes[i] = newLane(s, i, len(s.lanes))
	}
	s.budgets, err = openBudgets(s, options)
	if err != nil {
		return nil, err
	}
	if err := s.start(options.OnWarning); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *Store) start(warn func(string)) error {
	var stop context.Context
	stop, s.stop = context.WithCancel(context.Background())
	first := make(chan error, 2)
	s.running.Go(func() {
		first <- s.lanes[0].probe(stop, newEncoder(s.namespace), max(s.timeout, startPatience), func(err error) { first <- err })
	})
	err := <-first
	if wrong := redisconn.Misconfiguration(err); wrong != nil {
		return wrong
	}
	for _, l := range s.lanes {
		if err != nil {
			l.down(err)
		}
		for range senders {
			s.running.Go(l.sendBatches)
		}
		s.running.Go(func() { l.watch(stop) })
	}
	if warn != nil {
		s.running.Go(func() { s.inspect(stop, warn) })
	}
	counted := make(chan struct{})
	s.beating.Go(func() { s.beat(stop, counted) })
	<-counted
	s.budgets.start(stop, &s.beating)
	return nil
}

// Timeout implements store.Shared.
func (s *Store) Timeout() time.Duration { return s.timeout }

// Apply implements store.Store.
func (s *Store) Apply(ctx context.Context, step *store.Step) error {
	if lane := s.laneOfStep(step); lane != severalLanes {
		return s.lanes[lane].submit(ctx, step)
	}
	return s.applyApart(ctx, step)
}

// ApplyEach implements store.Store. It waits for each batch before it sends the
// next, to keep the order, and gives up at the first that runs out of time.
func (s *Store) ApplyEach(ctx context.Context, steps []*store.Step) {
	for len(steps) > 0 {
		n := 0
		for size := 0; n < len(steps) && size < maxBatch && s.laneOfStep(steps[n]) != severalLanes; n++ {
			size += max(len(steps[n].Charges), 1)
		}
		start := time.Now()
		if n == 0 {
			n, steps[0].Err = 1, s.applyApart(ctx, steps[0])
		} else {
			s.applyTogether(ctx, steps[:n])
		}
		failed := slices.IndexFunc(steps[:n], func(step *store.Step) bool { return step.Err != nil })
		if failed >= 0 && time.Since(start) > s.timeout/2 {
			for _, step := range steps[n:] {
				step.Err = store.NotApplied(steps[failed].Err)
			}
			return
		}
		steps = steps[n:]
	}
}

// Close fails the steps that have no answer yet, and saves the copy of the budgets.
func (s *Store) Close() error {
	s.stop()
	s.beating.Wait()
	for _, l := range s.lanes {
		l.queue.close()
		l.calls.Load().end()
	}
	s.link.close()
	s.running.Wait()
	return s.file.close()
}

// send repeats a call only when Redis says that it charged nothing.
func (s *Store) send(ctx context.Context, k *keeper, e *encoder, b *batch) error {
	err := s.call(ctx, k, e, b)
	if errors.Is(err, errClockMissed) {
		err = s.call(ctx, k, e, b)
	}
	// Some of the keys have moved to another shard, and the rest are about to.
	for redisconn.CodeOf(err) == "TRYAGAIN" && time.Since(b.created) < s.timeout*3/4 {
		time.Sleep(time.Millisecond)
		err = s.call(ctx, k, e, b)
	}
	if redisconn.CodeOf(err) == "READONLY" {
		s.link.redial()
	}
	if err != nil && wasNotApplied(err) {
		return store.NotApplied(err)
	}
	return err
}

func (s *Store) call(ctx context.Context, k *keeper, e *encoder, b *batch) error {
	client, err := s.link.client()
	if err != nil {
		return err
	}
	local := time.Now().UnixMicro()
	keys, argument := e.encode(b, k, s.testClock(), local+s.skew.Load(), s.slack.Microseconds())
	// The batch's timer holds the deadline: the client sends a command even
	// after its context has ended.
	reply, err := s.script.Exec(ctx, client, keys, []string{string(argument)}).AsBytes()
	if err != nil {
		return err
	}
	err = decode(reply, b, e, k)
	if err == nil || errors.Is(err, errClockMissed) {
		s.skew.Store(b.now - local)
	}
	return err
}

// testClock is 0, which tells a script to ask Redis, unless a test sets the clock.
func (s *Store) testClock() int64 {
	if s.clock == nil {
		return 0
	}
	return s.clock()
}

// now is the node's idea of the clock of Redis.
func (s *Store) now() int64 {
	if s.clock != nil {
		return s.clock()
	}
	return time.Now().UnixMicro() + s.skew.Load()
}
