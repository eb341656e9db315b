// Package lease decides a busy key in the node, from a slice of its token bucket
// that the node has paid for in the store. No node holds more than its share of
// the charge's Slack, which is therefore the most that any span can admit beyond
// the exact answer.
package lease

import (
	"context"
	"hash/maphash"
	"slices"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/limit/store"
)

const (
	shardCount     = 64
	leasesPerShard = 64
	// A key is busy once it is asked for this many times in a demandSpan.
	busy = 8
)

// Store is a store.Store that answers some charges itself.
type Store struct {
	store.Store
	timeout time.Duration
	nodes   func() int
	start   time.Time
	seed    maphash.Seed
	shards  [shardCount]shard

	stop    context.Context
	halt    context.CancelFunc
	running sync.WaitGroup
}

type shard struct {
	sync.Mutex
	leases map[store.Counter]*lease
	// warming counts requests for keys with no lease. Keys that share a cell wear
	// its count down, so only a busy one gets far.
	warming [64]struct {
		hash  uint64
		count demand
	}
}

// New wraps a store whose steps take at most timeout. nodes is how many share
// each Slack, or 0 while that is not known. Close leaves the store open.
func New(inner store.Store, timeout time.Duration, nodes func() int) *Store {
	s := &Store{Store: inner, timeout: timeout, nodes: nodes, start: time.Now(), seed: maphash.MakeSeed()}
	for i := range s.shards {
		s.shards[i].leases = map[store.Counter]*lease{}
	}
	s.stop, s.halt = context.WithCancel(context.Background())
	s.running.Go(s.keepUp)
	return s
}

func (s *Store) now() int64 { return time.Since(s.start).Microseconds() }

func (s *Store) locate(name *store.Counter) (sh *shard, hash uint64) {
	hash = maphash.Bytes(s.seed, name.Key.Bytes()) ^ name.Table>>1
	return &s.shards[hash%shardCount], hash
}

// most is what this node may hold of a counter.
func (s *Store) most(c *store.Charge) int64 {
	if nodes := s.nodes(); nodes > 0 {
		return c.Slack / int64(nodes)
	}
	return 0
}

// A ticket needs a receipt from the store for each of its charges.
func mayLease(step *store.Step, c *store.Charge) bool {
	return c.Slack > 0 && c.Mode == store.Enforce && c.Cost > 0 && step.Ticket.Action == store.NoTicket
}

// Apply implements store.Store.
func (s *Store) Apply(ctx context.Context, step *store.Step) error {
	var few [4]*lease
	leases := few[:0]
	first := true
	var waited time.Time
	for i := range step.Charges {
		if !mayLease(step, &step.Charges[i]) {
			continue
		}
		l, err := s.spend(ctx, &step.Charges[i], &waited)
		if err != nil {
			s.putBack(step, leases)
			return store.NotApplied(err)
		}
		if l != nil && len(step.Charges) == 1 {
			return nil
		}
		if l != nil {
			if first {
				leases = append(leases, make([]*lease, len(step.Charges))...)
				first = false
			}
			leases[i] = l
		}
	}
	if !waited.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, waited.Add(s.timeout))
		defer cancel()
	}
	if first {
		return s.Store.Apply(ctx, step)
	}
	err := s.applyRest(ctx, step, leases)
	if err != nil || !step.Admitted() {
		s.putBack(step, leases)
	}
	return err
}

// applyRest sends the store the charges that no lease decided, and only to be
// judged if one refused.
func (s *Store) applyRest(ctx context.Context, step *store.Step, leases []*lease) error {
	if !slices.Contains(leases, nil) {
		return nil
	}
	rest := &store.Step{}
	refused := false
	for i, l := range leases {
		if l == nil {
			rest.Charges = append(rest.Charges, step.Charges[i])
		} else if step.Charges[i].Outcome.Wait != 0 {
			refused = true
		}
	}
	for i := 0; refused && i < len(rest.Charges); i++ {
		rest.Charges[i].Mode = store.Peek
	}
	err := s.Store.Apply(ctx, rest)
	for i, l := range leases {
		if l == nil {
			step.Charges[i].Outcome = rest.Charges[0].Outcome
			rest.Charges = rest.Charges[1:]
		}
	}
	step.Now = rest.Now
	return err
}

// ApplyEach implements store.Store. Only steps of one charge use leases here. It
// gives up at the first refill that runs out of time.
func (s *Store) ApplyEach(ctx context.Context, steps []*store.Step) {
	exact := make([]*store.Step, 0, len(steps))
	for i, step := range steps {
		var l *lease
		var waited time.Time
		var err error
		step.Err = nil
		if len(step.Charges) == 1 && mayLease(step, &step.Charges[0]) {
			l, err = s.spend(ctx, &step.Charges[0], &waited)
		}
		switch {
		case err != nil && time.Since(waited) > s.timeout/2:
			for _, step := range slices.Concat(exact, steps[i:]) {
				step.Err = store.NotApplied(err)
			}
			return
		case err != nil:
			step.Err = store.NotApplied(err)
		case l == nil:
			exact = append(exact, step)
		}
	}
	s.Store.ApplyEach(ctx, exact)
}

func (s *Store) putBack(step *store.Step, leases []*lease) {
	for i, l := range leases {
		if c := &step.Charges[i]; l != nil && c.Outcome.Charged {
			sh, _ := s.locate(new(c.Counter()))
			sh.Lock()
			l.held += min(c.Cost, l.room(s.most(c)))
			sh.Unlock()
			c.Outcome.Charged = false
			c.Outcome.Remaining = c.Outcome.Remaining + c.Cost
		}
	}
}
