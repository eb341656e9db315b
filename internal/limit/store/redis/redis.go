// Package redis is the store that keeps counters in Redis or Valkey. A Lua script applies the
// steps. Steps that arrive while a script call is in flight are sent together in the next call.
//
// A step goes to a lane (lane.go, cluster.go), whose queue gathers steps into batches (queue.go,
// batch.go, timeouts.go). request.go and reply.go encode a batch for the script, which script.go
// assembles from the files in lua/. layout.go names the keys, connection.go holds the client, and
// health.go counts the nodes and reports outages.
//
// Budgets survive a loss of Redis's data (budgets.go). Each node keeps a copy of them (copies.go),
// updates the copy (scan.go) and saves it (checkpoint.go). A keeper detects a loss (keeper.go) and
// restores the copy (restore.go).
//
// trim.go and trim_logs.go delete little-used counters when Redis is short of memory.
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

// These are the defaults of the fields of Options.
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
	// URL is the address of Redis, in a form that docs/operations/stores.md describes.
	URL string
	// Namespace is the prefix of every key. Stores with different namespaces share nothing.
	Namespace string
	// Timeout bounds every step, its time in the queue included.
	Timeout time.Duration
	// OnWarning, if set, is called about a setting of Redis that can lose counters.
	OnWarning func(string)
	// DataDir, if set, is the folder that keeps the node's copy of the budgets' counters across
	// restarts.
	DataDir string
	// OnSaveError, if set, is called with the error of each failed save to DataDir. The save is
	// retried within a second.
	OnSaveError func(error)
	// SaveGate, if set, holds back all saves until it is opened.
	SaveGate *journal.Gate
	// MaxKeys caps the counters in the node's copy of the budgets. Zero means DefaultMaxKeys.
	MaxKeys int
	// Clock replaces the clock of Redis in tests, in microseconds since the epoch.
	Clock func() int64
}

// Store keeps counters in Redis. It implements store.Shared, store.Durable and store.Trimmer, and
// is safe for concurrent use.
type Store struct {
	connection *connection
	script     *rueidis.Lua
	lanes      []*lane
	namespace  string
	timeout    time.Duration
	clock      func() int64
	slack      time.Duration
	// skew is the clock of Redis minus the node's clock, in microseconds. The node uses it to
	// choose which boundaries of calendar windows to send to the script, and as the clock for its
	// copy of the budgets.
	skew   atomic.Int64
	health health
	*budgets

	stop context.CancelFunc
	// beating tracks the goroutines that still need the lanes while they stop, and running tracks
	// the others.
	beating, running sync.WaitGroup
}

// Open returns a store and starts its background work. It blocks until its first calls have
// succeeded or timed out. It fails if the options are invalid, or if Redis refuses the account or
// the script. It succeeds if Redis is down, and then connects when it can. The caller must call
// Close.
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
	s.connection = newConnection(option)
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

// start probes Redis, starts the goroutines, and waits for the first attempt to count the nodes.
func (s *Store) start(warn func(string)) error {
	var stop context.Context
	stop, s.stop = context.WithCancel(context.Background())
	first := make(chan error, 2)
	s.running.Go(func() {
		onSilence := func(err error) { first <- err }
		first <- s.lanes[0].probe(stop, newEncoder(s.namespace), max(s.timeout, startPatience), onSilence)
	})
	err := <-first
	if wrong := redisconn.Misconfiguration(err); wrong != nil {
		return wrong
	}
	for _, l := range s.lanes {
		if err != nil {
			l.markDown(err)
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
	s.beating.Go(func() { s.countNodes(stop, counted) })
	<-counted
	s.budgets.start(stop, &s.beating)
	return nil
}

// Timeout implements store.Shared.
func (s *Store) Timeout() time.Duration { return s.timeout }

// Apply implements store.Store. It blocks for at most the store's timeout, and fails at once if the
// step's lane is known to be down.
func (s *Store) Apply(ctx context.Context, step *store.Step) error {
	if lane := s.laneOfStep(step); lane != severalLanes {
		return s.lanes[lane].submit(ctx, step)
	}
	return s.applyAcrossLanes(ctx, step)
}

// ApplyEach implements store.Store. It waits for each batch before it sends the next, to keep the
// order. After a batch that failed slowly, it fails the remaining steps without sending them.
func (s *Store) ApplyEach(ctx context.Context, steps []*store.Step) {
	for len(steps) > 0 {
		n := 0
		for size := 0; n < len(steps) && size < maxBatch && s.laneOfStep(steps[n]) != severalLanes; n++ {
			size += max(len(steps[n].Charges), 1)
		}
		start := time.Now()
		if n == 0 {
			steps[0].Err = s.applyAcrossLanes(ctx, steps[0])
			n = 1
		} else {
			s.applyByLane(ctx, steps[:n])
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

// Close fails the steps that have no result yet, waits for the store's goroutines, and saves the
// copy of the budgets.
func (s *Store) Close() error {
	s.stop()
	s.beating.Wait()
	for _, l := range s.lanes {
		l.queue.close()
		l.calls.Load().end()
	}
	s.connection.close()
	s.running.Wait()
	return s.file.close()
}

// send runs a batch and fills in its results. It retries only when Redis says that nothing was
// charged.
func (s *Store) send(ctx context.Context, k *keeper, e *encoder, b *batch) error {
	err := s.call(ctx, k, e, b)
	if errors.Is(err, errClockMissed) {
		err = s.call(ctx, k, e, b)
	}
	// TRYAGAIN means that some of the keys have moved to another Cluster node, and the rest will
	// soon.
	for redisconn.ErrorCode(err) == "TRYAGAIN" && time.Since(b.created) < s.timeout*3/4 {
		time.Sleep(time.Millisecond)
		err = s.call(ctx, k, e, b)
	}
	if redisconn.ErrorCode(err) == "READONLY" {
		s.connection.redial()
	}
	if err != nil && wasNotApplied(err) {
		return store.NotApplied(err)
	}
	return err
}

// call makes one script call for a batch.
func (s *Store) call(ctx context.Context, k *keeper, e *encoder, b *batch) error {
	client, err := s.connection.client()
	if err != nil {
		return err
	}
	local := time.Now().UnixMicro()
	keys, argument := e.encode(b, k, s.testClock(), local+s.skew.Load(), s.slack.Microseconds())
	// The batch's timer enforces the deadline, and not ctx, because the client sends a command even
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

// testClock returns the time of a test's clock, or else 0, which tells a script to use the clock of
// Redis.
func (s *Store) testClock() int64 {
	if s.clock == nil {
		return 0
	}
	return s.clock()
}

// now returns the node's estimate of the clock of Redis.
func (s *Store) now() int64 {
	if s.clock != nil {
		return s.clock()
	}
	return time.Now().UnixMicro() + s.skew.Load()
}
