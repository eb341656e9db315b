package engine

import (
	"sync"

	"github.com/cespare/xxhash/v2"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	seenShards = 64
	// About half a million counters, in 40 MB.
	seenPerShard = 8192
	// A counter that is whole again this soon, in microseconds, is so before an outage shows.
	tooBrief = 20_000
)

// lastSeen remembers what the store last said was left of a counter, where that
// is little enough to hold its emergency counter back.
type lastSeen struct {
	// seed is random, so that no caller can aim at another's place, and is saved with the sightings.
	seed   uint64
	shards [seenShards]seenShard
}

type seenShard struct {
	sync.Mutex
	byHash map[uint64]sighting
}

// sighting holds from at until the counter would be whole again.
type sighting struct{ left, at, until int64 }

func (s *lastSeen) locate(c *store.Charge) (*seenShard, uint64) {
	var digest xxhash.Digest
	digest.ResetWithSeed(s.seed)
	_, _ = digest.Write(c.Key.Bytes()) // it never fails
	hash := digest.Sum64() ^ c.Table.ID>>1
	return &s.shards[hash%seenShards], hash
}

func (e *Engine) remember(c *Call) {
	var now int64
	for i, a := range c.owners {
		charge := &c.step.Charges[i]
		o := &charge.Outcome
		if a.Limit.OnFailure != policy.FailLocal || o.Skipped || o.Recalled || e.recalls(charge) {
			continue
		}
		share := charge.Rule.Limit/int64(e.Nodes()) + 1
		if a.Limit.Emergency != nil || charge.Rule.Kind == algorithm.LeakyBucket {
			share = algorithm.MaxAmount
		}
		sh, hash := e.fallback.seen.locate(charge)
		if o.Reset <= tooBrief || o.Remaining >= max(share+charge.Floor, 2*charge.Cost) {
			sh.forget(hash)
			continue
		}
		if now == 0 {
			now = e.clock()
		}
		sh.put(hash, sighting{o.Remaining, now, now + o.Reset})
	}
}

// correct takes a finish that the store has applied.
func (s *lastSeen) correct(c *store.Charge, now int64) {
	sh, hash := s.locate(c)
	sh.Lock()
	_, known := sh.byHash[hash]
	sh.Unlock()
	if o := &c.Outcome; known || c.Mode == store.Force {
		sh.put(hash, sighting{o.Remaining, now, now + o.Reset})
	}
}

// repaid takes a debt that the store has applied under a roomier rule.
func (s *lastSeen) repaid(c *store.Charge, rule *algorithm.Rule, now int64) {
	sh, hash := s.locate(c)
	used := c.Rule.Limit - c.Outcome.Remaining
	sh.put(hash, sighting{max(rule.Limit-used, 0), now, now + c.Outcome.Reset})
}

// recall is for a budget of which the store keeps no copy on this node.
func (s *lastSeen) recall(c *store.Charge, rule *algorithm.Rule, now int64) (r store.Recalled) {
	sh, hash := s.locate(c)
	sh.Lock()
	defer sh.Unlock()
	seen := sh.byHash[hash]
	if seen.until <= now {
		return r
	}
	r.Used = max(rule.Limit-seen.left, 0)
	r.Reset = seen.until - now
	if c.Cost > seen.left && rule.Kind == algorithm.FixedWindow {
		r.Wait = r.Reset
	}
	return r
}

// leastWait is how long the store would at least have asked that cost to wait, by its own rule.
func (seen *sighting) leastWait(rule *algorithm.Rule, cost, now int64) int64 {
	untilWhole := seen.until - now
	switch rule.Kind {
	case algorithm.FixedWindow:
		return untilWhole
	case algorithm.TokenBucket:
		spare := float64(rule.Limit-cost) + float64(rule.Spare)/float64(rule.Den)
		return untilWhole - int64(min(1e6*spare/rule.PerSecond(), float64(untilWhole)))
	case algorithm.LeakyBucket:
		return untilWhole - rule.Period
	}
	return 0
}

func (s *lastSeen) add(c *store.Charge, amount int64) {
	sh, hash := s.locate(c)
	sh.Lock()
	defer sh.Unlock()
	if seen, ok := sh.byHash[hash]; ok {
		seen.left = max(min(seen.left+amount, algorithm.MaxAmount), -algorithm.MaxAmount)
		sh.byHash[hash] = seen
	}
}

func (sh *seenShard) forget(hash uint64) {
	sh.Lock()
	delete(sh.byHash, hash)
	sh.Unlock()
}

// put makes room by dropping, of a few sightings at random, the one that ends first.
func (sh *seenShard) put(hash uint64, s sighting) {
	sh.Lock()
	defer sh.Unlock()
	if sh.byHash == nil {
		sh.byHash = map[uint64]sighting{}
	}
	sh.byHash[hash] = s
	if len(sh.byHash) <= seenPerShard {
		return
	}
	looked := 0
	for other, candidate := range sh.byHash {
		if candidate.until < s.until {
			hash = other
			s = candidate
		}
		looked++
		if looked == 4 {
			break
		}
	}
	delete(sh.byHash, hash)
}

func (s *lastSeen) sweep(shard int, now int64) {
	sh := &s.shards[shard%seenShards]
	sh.Lock()
	defer sh.Unlock()
	for hash, seen := range sh.byHash {
		if seen.until <= now {
			delete(sh.byHash, hash)
		}
	}
	if len(sh.byHash) == 0 {
		sh.byHash = nil
	}
}

// recollection is a sighting's verdict on one emergency charge.
type recollection struct {
	known bool
	// left is after the charge, if that was held.
	left, held, wait int64
}

// hold takes the cost out of what was last seen, or closes the emergency rule if it does not fit.
// whole and floor are the rule and the floor that the store goes by.
func (s *lastSeen) hold(c *store.Charge, rule, whole *algorithm.Rule, floor, now int64) (r recollection) {
	sh, hash := s.locate(c)
	sh.Lock()
	defer sh.Unlock()
	seen := sh.byHash[hash]
	if seen.until <= now || rule.Closed {
		return r
	}
	r.known = true
	r.left = seen.left
	if rule.Kind.IsBucket() {
		refilled, _ := rule.Drained(max(now-seen.at, 0))
		r.left += refilled
	}
	lacking := c.Cost + c.Floor - r.left
	if rule.Kind == algorithm.LeakyBucket {
		lacking = 1 - r.left // any cost may take a turn
	}
	switch {
	case c.Cost+floor > whole.Limit && c.Mode != store.Force:
		// No wait can help, which the emergency counter says too.
		return recollection{}
	case lacking > 0 && c.Mode != store.Force:
		r.wait = seen.leastWait(whole, c.Cost+floor, now)
		if r.wait <= 0 {
			r.wait = min(shortestWait(whole, c.Cost), seen.until-now)
		}
		rule.Closed = true
	case rule.Kind == algorithm.Permits:
		rule.Limit = min(rule.Limit, r.left)
	case c.Mode != store.Peek:
		r.held, r.left, seen.left = c.Cost, r.left-c.Cost, max(seen.left-c.Cost, -algorithm.MaxAmount)
		sh.byHash[hash] = seen
	}
	return r
}

// settle gives back what was held for a charge that was not made, and corrects its outcome.
func (s *lastSeen) settle(c *store.Charge, r recollection, charged bool) {
	if !r.known {
		return
	}
	if r.held > 0 && !charged {
		s.add(c, r.held)
		r.left += r.held
	}
	c.Outcome.Remaining = max(min(c.Outcome.Remaining, r.left), 0)
	if r.wait > 0 && !c.Outcome.Skipped {
		c.Outcome.Wait = r.wait
		c.Outcome.Remaining = max(r.left, 0)
		c.Outcome.Reset = r.wait
	}
}
