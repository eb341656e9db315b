package lease

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/limit/store"
)

const upkeepEvery = 100 * time.Millisecond

func (s *Store) keepUp() {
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

// returnUnused gives back the tokens of keys that have gone quiet, those that are
// old, and those beyond the node's share of a fleet that has grown.
func (s *Store) returnUnused(all bool) {
	var steps []*store.Step
	for i := range s.shards {
		sh := &s.shards[i]
		sh.Lock()
		now := s.now()
		for name, l := range sh.leases {
			unused := l.held - s.most(&l.charge)
			if isQuiet := l.demand.at(now) < 2*l.charge.Cost; l.refill == nil && (all || isQuiet) {
				delete(sh.leases, name)
				unused = l.held
			} else if now-l.heard > life {
				unused = l.held
			}
			if unused > 0 {
				steps = append(steps, l.giveBack(unused))
			}
		}
		sh.Unlock()
	}
	// Tokens that do not get back are only lost.
	s.Store.ApplyEach(context.Background(), steps)
}

// Held is how much of the counter the node has paid for and not spent.
func (s *Store) Held(name store.Counter) int64 {
	sh, _ := s.locate(&name)
	sh.Lock()
	defer sh.Unlock()
	if l := sh.leases[name]; l != nil {
		return l.held
	}
	return 0
}

// Close returns what the node holds.
func (s *Store) Close() error {
	s.halt()
	// Whoever saw the store still open has started its refill once it lets go of its shard.
	s.returnUnused(true)
	s.running.Wait()
	s.returnUnused(true)
	return nil
}
