// Package lease lets a node decide a busy key by itself, from a lease: tokens of the key's bucket
// that the node has already paid for in the store. No node holds more than its share of the
// charge's Slack, so Slack is the most that the fleet can admit, in any span of time, beyond what
// an exact limit would.
//
// store.go has the Store that wraps another store. spend.go decides a charge from a lease and
// refills the lease, lease.go has the state of one lease, and upkeep.go returns unused tokens.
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
	// busy is how many requests in one demandSpan make a key busy, so that it gets a lease.
	busy = 8
)

// Store is a store.Store that decides charges on busy keys from leases, and passes all other
// charges to the store that it wraps. It is safe for concurrent use.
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
	// warming counts the requests for keys that have no lease. A request for another key that
	// hashes to the same cell lowers the cell's count, so only a busy key reaches a high count.
	warming [64]struct {
		hash  uint64
		count demand
	}
}

// New wraps a store whose steps take at most timeout, and starts the upkeep of the leases. nodes
// returns how many nodes share each Slack, or 0 while that is not known. Close the result when
// done.
func New(inner store.Store, timeout time.Duration, nodes func() int) *Store {
	s := &Store{Store: inner, timeout: timeout, nodes: nodes, start: time.Now(), seed: maphash.MakeSeed()}
	for i := range s.shards {
		s.shards[i].leases = map[store.Counter]*lease{}
	}
	s.stop, s.halt = context.WithCancel(context.Background())
	s.running.Go(s.runUpkeep)
	return s
}

func (s *Store) now() int64 { return time.Since(s.start).Microseconds() }

func (s *Store) locate(name *store.Counter) (sh *shard, hash uint64) {
	hash = maphash.Bytes(s.seed, name.Key.Bytes()) ^ name.Table>>1
	return &s.shards[hash%shardCount], hash
}

// maxHeld returns the most tokens that this node may hold of the charge's counter.
func (s *Store) maxHeld(c *store.Charge) int64 {
	if nodes := s.nodes(); nodes > 0 {
		return c.Slack / int64(nodes)
	}
	return 0
}

// mayLease reports whether a lease may decide the charge. A step with a ticket is left to the
// store, because a ticket needs the store's receipt for each of its charges.
func mayLease(step *store.Step, c *store.Charge) bool {
	return c.Slack > 0 && c.Mode == store.Enforce && c.Cost > 0 && step.Ticket.Action == store.NoTicket
}

// MayDecide reports whether a lease may decide any of the step's charges.
func MayDecide(step *store.Step) bool {
	for i := range step.Charges {
		if mayLease(step, &step.Charges[i]) {
			return true
		}
	}
	return false
}

// Apply implements store.Store. It calls the inner store only for the charges that no lease
// decides, and may block for a refill.
func (s *Store) Apply(ctx context.Context, step *store.Step) error {
	// leases stays empty until a lease decides a charge, and then has one entry for each charge.
	var few [4]*lease
	leases := few[:0]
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
			if len(leases) == 0 {
				leases = append(leases, make([]*lease, len(step.Charges))...)
			}
			leases[i] = l
		}
	}
	if !waited.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, waited.Add(s.timeout))
		defer cancel()
	}
	if len(leases) == 0 {
		return s.Store.Apply(ctx, step)
	}
	err := s.applyRest(ctx, step, leases)
	if err != nil || !step.Admitted() {
		s.putBack(step, leases)
	}
	return err
}

// applyRest sends the inner store the charges that no lease decided. If a lease refused the step,
// those charges are only peeks.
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
	if refused {
		for i := range rest.Charges {
			rest.Charges[i].Mode = store.Peek
		}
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

// ApplyEach implements store.Store. It uses leases only for steps with a single charge, and starts all
// the refills that they need before it waits for any. If a refill runs out of time, it fails all the
// steps that are not yet decided.
func (s *Store) ApplyEach(ctx context.Context, steps []*store.Step) {
	if !slices.ContainsFunc(steps, MayDecide) {
		s.Store.ApplyEach(ctx, steps)
		return
	}
	undecided := make([]*store.Step, 0, len(steps))
	var refills map[*store.Step]*refill
	for _, step := range steps {
		var l *lease
		var pending *refill
		step.Err = nil
		if len(step.Charges) == 1 && mayLease(step, &step.Charges[0]) {
			l, pending = s.trySpend(&step.Charges[0], step.Charges[0].Cost)
		}
		if l == nil {
			undecided = append(undecided, step)
		}
		if pending != nil {
			if refills == nil {
				refills = map[*store.Step]*refill{}
			}
			refills[step] = pending
		}
	}
	exact := undecided[:0]
	for i, step := range undecided {
		var l *lease
		var waited time.Time
		var err error
		if pending := refills[step]; pending != nil {
			l, err = s.spendAfter(ctx, &step.Charges[0], pending, &waited)
		}
		switch {
		case err != nil && time.Since(waited) > s.timeout/2:
			for _, step := range slices.Concat(exact, undecided[i:]) {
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

// putBack returns to their leases the tokens of a step that was not admitted after all.
func (s *Store) putBack(step *store.Step, leases []*lease) {
	for i, l := range leases {
		c := &step.Charges[i]
		if l != nil && c.Outcome.Charged {
			sh, _ := s.locate(new(c.Counter()))
			sh.Lock()
			l.held += min(c.Cost, l.room(s.maxHeld(c)))
			sh.Unlock()
			c.Outcome.Charged = false
			c.Outcome.Remaining += c.Cost
		}
	}
}
