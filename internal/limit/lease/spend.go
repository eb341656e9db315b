package lease

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/limit/store"
)

// spend decides the charge from the counter's lease, and returns that lease. It returns nil if the
// inner store must decide instead. It may block for a refill, and sets *waited to the time at which
// it first did so.
func (s *Store) spend(ctx context.Context, c *store.Charge, waited *time.Time) (*lease, error) {
	l, pending := s.trySpend(c, c.Cost)
	if pending == nil {
		return l, nil
	}
	return s.spendAfter(ctx, c, pending, waited)
}

// spendAfter is spend for a charge that trySpend has told to wait for a refill.
func (s *Store) spendAfter(ctx context.Context, c *store.Charge, r *refill, waited *time.Time) (l *lease, err error) {
	for r != nil && (waited.IsZero() || time.Since(*waited) <= s.timeout/4) {
		if err := s.await(ctx, r, waited); err != nil {
			return nil, err
		}
		l, r = s.trySpend(c, 0)
	}
	return l, nil
}

// trySpend is spend without blocking. It returns the lease that has decided the charge, or the refill
// to wait for, or neither. asked is the cost to add to the demand.
func (s *Store) trySpend(c *store.Charge, asked int64) (*lease, *refill) {
	name := c.Counter()
	sh, hash := s.locate(&name)
	sh.Lock()
	defer sh.Unlock()
	now := s.now()
	l := sh.leases[name]
	if l == nil {
		l = s.leaseIfBusy(sh, hash, c, now)
	}
	// An override or a new policy may give the counter another rule, which the lease cannot serve.
	if l == nil || l.charge.Rule != c.Rule && *l.charge.Rule != *c.Rule || l.charge.Slack != c.Slack {
		return nil, nil
	}
	if decided, pending := s.decide(sh, l, c, now, asked); !decided {
		return nil, pending
	}
	return l, nil
}

// await blocks until the refill ends, and returns the refill's error. It gives up when the context
// ends, or one timeout after *waited.
func (s *Store) await(ctx context.Context, r *refill, waited *time.Time) error {
	// The first wait needs no timer, because a refill ends within the timeout by itself.
	var late <-chan time.Time
	if waited.IsZero() {
		*waited = time.Now()
	} else {
		late = time.After(s.timeout - time.Since(*waited))
	}
	select {
	case <-r.done:
		return r.err
	case <-late:
		return context.DeadlineExceeded
	case <-ctx.Done():
		return ctx.Err()
	}
}

// leaseIfBusy counts a request for a counter that has no lease. Once the key is busy, it creates
// and returns an empty lease, and until then it returns nil. The caller must hold the shard's lock.
func (s *Store) leaseIfBusy(sh *shard, hash uint64, c *store.Charge, now int64) *lease {
	cell := &sh.warming[hash/shardCount%uint64(len(sh.warming))]
	if cell.hash != hash {
		cell.count.at(now)
		if cell.count.current > 0 {
			cell.count.current--
			return nil
		}
		cell.hash = hash
		cell.count = demand{}
	}
	if cell.count.add(now, 1) < busy || len(sh.leases) >= leasesPerShard || s.maxHeld(c) < 2*c.Cost {
		return nil
	}
	l := &lease{charge: *c}
	l.demand.add(now, busy*c.Cost)
	sh.leases[c.Counter()] = l
	return l
}

// decide admits or denies the charge from the lease if it can, and starts a refill if the lease is
// running low. If the lease has too few tokens but the store may have more, decide returns the
// refill to wait for. asked is the cost to add to the demand. The caller must hold the shard's
// lock.
func (s *Store) decide(sh *shard, l *lease, c *store.Charge, now, asked int64) (decided bool, pending *refill) {
	target := min(l.demand.add(now, asked), s.maxHeld(c))
	fits := l.held >= c.Cost
	worthwhile := target >= 2*c.Cost && now >= l.backoffUntil
	l.charge.Cost = c.Cost
	if fits {
		l.held -= c.Cost
	}
	isDry := now < l.dryUntil
	if worthwhile && !isDry && l.refill == nil && l.held <= target/2 && s.stop.Err() == nil {
		s.startRefill(sh, l, target-l.held)
	}
	switch {
	case fits:
		l.fillOutcome(c, now, 0)
	case !worthwhile:
		return false, nil
	case isDry:
		l.fillOutcome(c, now, max(l.dryUntil, l.dueAt(c.Cost-l.held))-now)
	default:
		return false, l.refill
	}
	return true, nil
}

// startRefill asks the store for tokens in the background. The caller must hold the shard's lock.
func (s *Store) startRefill(sh *shard, l *lease, tokens int64) {
	r := &refill{asked: tokens, done: make(chan struct{})}
	c := l.charge
	c.Mode = store.Partial
	c.Cost = tokens
	l.refill = r
	step := &store.Step{Charges: []store.Charge{c}, Ticket: store.Ticket{Action: store.Try}}
	s.running.Go(func() {
		defer close(r.done)
		r.err = s.Store.Apply(context.Background(), step)
		sh.Lock()
		defer sh.Unlock()
		if r.err == nil {
			l.receive(step, s.now())
		} else {
			l.backoffUntil = s.now() + failureBackoff
		}
		l.refill = nil
	})
}
