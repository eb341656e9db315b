package lease

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/limit/store"
)

const upkeepEvery = 100 * time.Millisecond

// runUpkeep returns unused tokens at intervals, until the Store is closed.
func (s *Store) runUpkeep() {
	ticker := time.NewTicker(upkeepEvery)
	defer ticker.Stop()
	for {
		select {
		case <-s.stop.Done():
			return
		case <-ticker.C:
			s.returnUnused(false)
		}
	}
}

// returnUnused gives tokens back to the store: the tokens of keys that have gone quiet, tokens
// older than life, and tokens beyond the node's share after the fleet has grown. With all, it ends
// every lease that has no refill in flight.
func (s *Store) returnUnused(all bool) {
	var steps []*store.Step
	for i := range s.shards {
		sh := &s.shards[i]
		sh.Lock()
		now := s.now()
		for name, l := range sh.leases {
			unused := l.held - s.maxHeld(&l.charge)
			isQuiet := l.demand.at(now) < 2*l.charge.Cost
			if l.refill == nil && (all || isQuiet) {
				delete(sh.leases, name)
				unused = l.held
			} else if now-l.refilledAt > life {
				unused = l.held
			}
			if unused > 0 {
				steps = append(steps, l.giveBack(unused))
			}
		}
		sh.Unlock()
	}
	// Failures are ignored: a token that is not returned is lost, but admits nothing extra.
	s.Store.ApplyEach(context.Background(), steps)
}

// Held returns how many of the counter's tokens the node has paid for and not yet spent. It does no
// I/O.
func (s *Store) Held(name store.Counter) int64 {
	sh, _ := s.locate(&name)
	sh.Lock()
	defer sh.Unlock()
	if l := sh.leases[name]; l != nil {
		return l.held
	}
	return 0
}

// Close returns all leased tokens, and blocks until the store has responded. It leaves the inner
// store open, and always returns nil.
func (s *Store) Close() error {
	s.halt()
	// The first pass takes every shard's lock. After that pass, each caller that saw the Store
	// still open has started its refill, so Wait covers all refills. The second pass returns what
	// they got.
	s.returnUnused(true)
	s.running.Wait()
	s.returnUnused(true)
	return nil
}
