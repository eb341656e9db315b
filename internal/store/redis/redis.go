// Package redis keeps counters in Redis or Valkey. Steps that arrive while a
// script call is in flight ride the next one together.
package redis

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/internal/store"
)

// Defaults of Options.
const (
	DefaultNamespace = "weir"
	DefaultTimeout   = 100 * time.Millisecond
)

const (
	// senders keeps Redis busy with one batch while the node handles another.
	senders = 2
	// keySlack is how long a key outlives its counters, so that its TTL need
	// not move with every charge.
	keySlack = 2 * time.Second
)

var (
	errTimeout = errors.New("no answer from Redis within the store timeout")
	errClosed  = errors.New("the store is closed")

	namespacePattern = regexp.MustCompile(`^[A-Za-z0-9._:-]{1,64}$`)
)

// Options configure a Store. Only URL is required.
type Options struct {
	// URL is redis:// or rediss://, as docs/stores.md describes.
	URL       string
	Namespace string
	// Timeout bounds every step, its time in the queue included.
	Timeout time.Duration
	// Clock replaces the clock of Redis in tests, in microseconds since the epoch.
	Clock func() int64
}

// Store is a store.Store in Redis.
type Store struct {
	client rueidis.Client
	script *rueidis.Lua
	queue  *queue
	clock  func() int64
	slack  time.Duration
	// skew is the store's clock less the node's. It only chooses which calendar
	// edges to send.
	skew    atomic.Int64
	senders sync.WaitGroup
}

// Open connects, and checks that the account may run the script.
func Open(options Options) (*Store, error) {
	namespace := cmp.Or(options.Namespace, DefaultNamespace)
	if !namespacePattern.MatchString(namespace) {
		return nil, fmt.Errorf("namespace %q must be 1 to 64 letters, digits or any of . _ : -", namespace)
	}
	client, err := connect(options.URL)
	if err != nil {
		return nil, err
	}
	s := &Store{
		client: client,
		script: rueidis.NewLuaScript(scriptSource()),
		queue:  newQueue(cmp.Or(options.Timeout, DefaultTimeout)),
		clock:  options.Clock,
		slack:  keySlack,
	}
	if s.clock != nil {
		s.slack = time.Minute // TTLs run on while a test's clock stands still
	}
	if err := s.send(newEncoder(namespace), &batch{steps: []queuedStep{{}}}); err != nil {
		client.Close()
		return nil, fmt.Errorf("run the script on Redis: %w", err)
	}
	for range senders {
		s.senders.Go(func() {
			e := newEncoder(namespace)
			for b := s.queue.next(nil); b != nil; b = s.queue.next(b) {
				b.settle(s.send(e, b))
			}
		})
	}
	return s, nil
}

// Apply implements store.Store.
func (s *Store) Apply(ctx context.Context, step *store.Step) error {
	return s.queue.submit(ctx, step)
}

// ApplyEach implements store.Store. It waits for each batch before it sends the
// next, to keep the order, and gives up at the first failure.
func (s *Store) ApplyEach(ctx context.Context, steps []*store.Step) {
	var err error
	for len(steps) > 0 {
		n := 0
		for size := 0; n < len(steps) && size < maxBatch; n++ {
			size += max(len(steps[n].Charges), 1)
		}
		if err == nil {
			err = s.queue.submit(ctx, steps[:n]...)
		}
		for _, step := range steps[:n] {
			step.Err = err
		}
		steps = steps[n:]
	}
}

// Close fails the steps that have no answer yet.
func (s *Store) Close() error {
	s.queue.close()
	s.client.Close()
	s.senders.Wait()
	return nil
}

// send repeats a call only when the script says that it charged nothing.
func (s *Store) send(e *encoder, b *batch) error {
	err := s.call(e, b)
	if errors.Is(err, errClockMissed) {
		err = s.call(e, b)
	}
	return err
}

func (s *Store) call(e *encoder, b *batch) error {
	var now int64
	if s.clock != nil {
		now = s.clock()
	}
	local := time.Now().UnixMicro()
	keys, argument := e.encode(b, now, local+s.skew.Load(), s.slack.Microseconds())
	// The batch's timer holds the deadline: the client sends a command even
	// after its context has ended.
	reply, err := s.script.Exec(context.Background(), s.client, keys, []string{string(argument)}).AsBytes()
	if err != nil {
		return err
	}
	if err = decode(reply, b); err == nil || errors.Is(err, errClockMissed) {
		s.skew.Store(b.now - local)
	}
	return err
}
