package memory

import (
	"context"
	"fmt"
	"hash/maphash"
	"slices"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// errFull refuses a step that needs a new counter in shadow, or a new versioned text
// (algorithm.Note), while the store holds as many of those as it may.
var errFull = store.NotApplied(fmt.Errorf(
	"%w: it holds as many counters in shadow, or loans between regions, as --max-keys allows",
	store.ErrOverloaded,
))

// place says where a counter or a ticket is stored, or would be.
type place struct {
	shard uint8
	hash  uint32
	table uint64
	key   *store.Key
}

func (s *Store) locate(table uint64, key *store.Key) place {
	sum := (maphash.Bytes(s.seed, key.Bytes()) ^ table) * 0x9e3779b97f4a7c15
	return place{shard: uint8(sum >> (64 - shardBits)), hash: uint32(sum >> 24), table: table, key: key}
}

// load copies the entry at p into c, and returns its slot. If there is no entry, it zeroes c and
// returns nil. The caller holds the shard's lock.
func (s *Store) load(p *place, c *algorithm.Counter) *slot {
	sh := &s.shards[p.shard]
	found := sh.find(p.hash, p.table, p.key)
	if found == nil {
		*c = algorithm.Counter{}
	} else {
		sh.load(found, c)
	}
	return found
}

// loadCounter is like load, but if the counter was evicted while it had nothing left, rebuilds it
// from the small copy in s.spent.
func (s *Store) loadCounter(p *place, rule *algorithm.Rule, c *algorithm.Counter, now int64) *slot {
	found := s.load(p, c)
	if found == nil && s.spent.inUse.Load() {
		s.recall(p, rule, c, now)
	}
	return found
}

// put writes c to found, the slot that load returned, or else to a new slot in the given pool. It
// returns the slot, or nil if it created none because c is unused or the pool is full.
func (s *Store) put(p *place, found *slot, c *algorithm.Counter, now int64, in pool) *slot {
	sh := &s.shards[p.shard]
	if found == nil && (in == shadowPool || in == sparePool) && c.State.Expires() != 0 && !s.hasRoom(in, 1) {
		if in == shadowPool {
			s.uncounted.Add(1)
		}
		return nil
	}
	if found == nil && s.spent.inUse.Load() {
		s.spent.remove(fingerprintOf(p.table, p.key))
	}
	switch {
	case found == nil && c.State.Expires() == 0:
		return nil
	case found == nil:
		if sh.overgrown() {
			sh.sweep(now-idleGrace, &s.poolSizes)
		}
		found = sh.insert(p.hash, p.table, p.key)
		found.setPool(in)
		found.setStanding(standing{birth: s.birth()})
		s.poolSizes[in].Add(1)
	case in == sparePool && found.pool() != in:
		// A finished ticket moves to the spare pool. If that pool is full, the record expires now.
		if !s.hasRoom(in, 1) {
			c.State[ticketExpires] = now
		}
		s.poolSizes[found.pool()].Add(-1)
		s.poolSizes[in].Add(1)
		found.setPool(in)
	}
	sh.put(found, c)
	return found
}

// regrade records how much of its quota a counter has used, which guides eviction. It reads that
// from a charge's outcome, whether or not the charge was made.
func (s *Store) regrade(p *place, found *slot, c *store.Charge) {
	// A peek is not a request. Weir's own corrections use a rule with the largest allowance, which
	// says nothing about the real quota.
	if found == nil || c.Mode == store.Peek || c.Rule.Closed ||
		c.Rule.Limit == algorithm.MaxAmount && found.grade != 0 {
		return
	}
	cost := c.Cost
	if c.Mode == store.Refund || c.Mode == store.Reset {
		cost = 0
	}
	g := gradeOf(c.Rule, c.Outcome.Remaining, c.Outcome.Reset, cost)
	if g != found.grade {
		s.shards[p.shard].markUnsaved(found)
	}
	found.noteRequest(g)
}

// Apply implements store.Store. It ignores the context and does no I/O, but may have to evict first
// if the store is full. It fails only if a capped pool has no room, with an error that matches
// store.ErrOverloaded and store.ErrNotApplied.
func (s *Store) Apply(_ context.Context, step *store.Step) error {
	wanted, err := s.apply(step, false)
	if err != nil && s.sweepIfDue() {
		wanted, err = s.apply(step, false)
	}
	if wanted > 0 {
		s.makeRoom(s.capOf(enforcedPool), wanted)
		_, err = s.apply(step, true)
	}
	return err
}

// apply locks the step's shards and applies the step. If the enforced pool has no room for the
// step's new keys, it changes nothing and returns their number. With pastCap, it adds the keys in
// any case.
func (s *Store) apply(step *store.Step, pastCap bool) (wanted int64, err error) {
	if len(step.Charges) == 1 && step.Ticket.Action == store.NoTicket && step.Charges[0].Mode == store.Enforce &&
		step.Charges[0].Rule.Kind != algorithm.Note {
		return s.applyOne(step, pastCap)
	}
	if !s.hasRoom(shadowPool, 8) || !s.hasRoom(sparePool, 1) {
		s.sweepIfDue()
	}

	var fewPlaces [8]place
	var fewShards [9]uint8
	places := fewPlaces[:0]
	shards := fewShards[:0]
	for i := range step.Charges {
		places = append(places, s.locate(step.Charges[i].Table.ID, &step.Charges[i].Key))
		shards = append(shards, places[i].shard)
	}
	var ticket place
	var ticketKey store.Key
	if step.Ticket.Action != store.NoTicket {
		ticketKey.Set(step.Ticket.ID[:])
		ticket = s.locate(ticketTable, &ticketKey)
		shards = append(shards, ticket.shard)
	}
	// All steps lock their shards in the same order, which rules out deadlock.
	slices.Sort(shards)
	shards = slices.Compact(shards)
	for _, i := range shards {
		s.shards[i].Lock()
	}
	step.Now = s.clock()
	switch {
	case step.Ticket.Action == store.Undo:
		s.undo(step, places)
	case step.Ticket.Action.Redeems():
		s.redeem(step, places, &ticket)
	default:
		wanted, err = s.decide(step, places, &ticket, pastCap)
	}
	for _, i := range shards {
		s.shards[i].Unlock()
	}
	return wanted, err
}

// ApplyEach implements store.Store.
func (s *Store) ApplyEach(ctx context.Context, steps []*store.Step) {
	for _, step := range steps {
		step.Err = s.Apply(ctx, step)
	}
}

// applyOne applies the commonest step, a single enforced charge with no ticket. It looks the
// counter up once, where decide does so twice.
func (s *Store) applyOne(step *store.Step, pastCap bool) (wanted int64, err error) {
	c := &step.Charges[0]
	p := s.locate(c.Table.ID, &c.Key)
	sh := &s.shards[p.shard]
	sh.Lock()
	defer sh.Unlock()
	// Reading the clock stalls until earlier memory loads finish, so do that before the look-up.
	now := s.clock()
	step.Now = now
	found := sh.find(p.hash, p.table, p.key)
	if found != nil && c.Floor == 0 {
		remaining, reset, done := c.Rule.Spend(&found.state, now, c.Cost)
		if done {
			sh.markUnsaved(found)
			found.noteRequest(gradeOf(c.Rule, remaining, reset, c.Cost))
			c.Outcome = store.Outcome{}
			c.Outcome.Remaining = remaining
			c.Outcome.Reset = reset
			c.Outcome.Charged = true
			return 0, nil
		}
	}
	var counter algorithm.Counter
	if found != nil {
		sh.load(found, &counter)
	} else if s.spent.inUse.Load() {
		s.recall(&p, c.Rule, &counter, now)
	}
	c.Rule.Advance(&counter, now)
	c.Outcome = store.Outcome{Wait: c.Rule.Wait(&counter, now, c.Cost+c.Floor)}
	if c.Outcome.Wait == 0 {
		in := enforcedPool
		if found == nil {
			in = poolOf(c)
			if in == shadowPool && !s.hasRoom(in, 1) {
				return 0, errFull
			}
			if in == enforcedPool && c.Cost > 0 && !pastCap && !s.hasRoom(in, 1) {
				return 1, nil
			}
		}
		c.Outcome.Delay, _ = c.Rule.Take(&counter, now, c.Cost, 0)
		c.Outcome.Charged = true
		found = s.put(&p, found, &counter, now, in)
	}
	c.Outcome.Remaining, c.Outcome.Reset = c.Rule.Report(&counter, now)
	s.regrade(&p, found, c)
	return 0, nil
}

// decide judges every charge, and then makes the charges that the verdicts allow. It returns the
// same results as Store.apply.
func (s *Store) decide(step *store.Step, places []place, ticket *place, pastCap bool) (wanted int64, err error) {
	var counter algorithm.Counter
	var forcedKeys, admittedKeys, trialKeys, notes int64
	for i := range step.Charges {
		c := &step.Charges[i]
		c.Outcome = store.Outcome{}
		if c.Otherwise && step.Charges[i-1].Outcome.Wait == 0 {
			c.Outcome.Skipped = true
			continue
		}
		isNew := s.loadCounter(&places[i], c.Rule, &counter, step.Now) == nil
		if c.Mode < store.Force {
			c.Rule.Advance(&counter, step.Now)
			c.Outcome.Wait = c.Rule.Wait(&counter, step.Now, costOf(c, &counter, step.Now)+c.Floor)
		}
		// Count the keys that the step would add to each pool.
		switch {
		case !isNew:
		case c.Table.Trial:
			trialKeys++
		case c.Cost == 0:
		case c.Rule.Kind == algorithm.Note:
			notes++
		case poolOf(c) != enforcedPool:
		case c.Mode == store.Force:
			forcedKeys++
		case c.Mode == store.Enforce || c.Mode == store.Partial:
			admittedKeys++
		}
	}
	admitted := step.Admitted()
	opens := admitted && step.Ticket.Action == store.Open
	if opens && !step.Ticket.Optional {
		admittedKeys++
	} else if !admitted {
		admittedKeys = 0
	}
	if !s.hasRoom(shadowPool, trialKeys) || !s.hasRoom(ownPool, notes) {
		return 0, errFull
	}
	if !pastCap && !s.hasRoom(enforcedPool, forcedKeys+admittedKeys) {
		return forcedKeys + admittedKeys, nil
	}

	var record algorithm.Counter
	step.Receipts = step.Receipts[:0]
	for i := range step.Charges {
		receipt := s.perform(step, &step.Charges[i], &places[i], admitted, algorithm.Receipt{})
		if opens {
			addReceipt(&record, receipt)
		} else if admitted && step.Ticket.Action == store.Try {
			step.Receipts = append(step.Receipts, receipt)
		}
	}
	if opens {
		record.State[ticketExpires] = step.Now + step.Ticket.Life
		found := s.load(ticket, &counter)
		s.put(ticket, found, &record, step.Now, poolIf(step.Ticket.Optional, sparePool))
	}
	return 0, nil
}

// perform changes one counter as the charge's mode says, fills in the outcome, and returns the
// receipt if it charged. For a refund, earlier is the receipt of the original charge.
func (s *Store) perform(
	step *store.Step,
	c *store.Charge,
	p *place,
	admitted bool,
	earlier algorithm.Receipt,
) (receipt algorithm.Receipt) {
	if c.Outcome.Skipped {
		return receipt
	}
	var counter algorithm.Counter
	now := step.Now
	holder := step.Ticket.ID.Holder()
	found := s.loadCounter(p, c.Rule, &counter, now)
	c.Rule.Advance(&counter, now)
	if c.Mode == store.Force {
		c.Outcome.Wait = c.Rule.Wait(&counter, now, c.Cost+c.Floor)
	}
	changed := true
	switch {
	case step.Ticket.Action == store.Renew && c.Mode != store.Refund:
		if !c.Rule.Renew(&counter, now, holder) {
			c.Outcome.Wait = algorithm.Never
		}
	case c.Mode == store.Refund:
		c.Rule.Refund(&counter, now, c.Cost, holder, earlier)
	case c.Mode == store.Reset:
		changed = admitted
		if changed {
			counter = algorithm.Counter{}
			s.needsRewrite.Store(true)
		}
	case c.Mode == store.Force, c.Mode != store.Peek && admitted && c.Outcome.Wait == 0:
		c.Outcome.Delay, receipt = c.Rule.Take(&counter, now, costOf(c, &counter, now), holder)
		c.Outcome.Charged = true
		if c.Outcome.Wait != 0 {
			c.Outcome.Delay = 0 // a refused caller has no turn
		}
	default:
		changed = false
	}
	if changed {
		in := enforcedPool
		if found == nil {
			in = poolOf(c)
		}
		found = s.put(p, found, &counter, now, in)
	}
	c.Outcome.Remaining, c.Outcome.Reset = c.Rule.Report(&counter, now)
	if c.Mode == store.Force {
		c.Outcome.Excess = c.Rule.Excess(&counter)
	} else if c.Rule.Kind == algorithm.Note && c.Outcome.Wait != 0 {
		c.Outcome.Note = counter.NoteText()
	}
	s.regrade(p, found, c)
	return receipt
}

// costOf returns the amount to charge. For a Partial charge, that is at most what is left, but at
// least 1.
func costOf(c *store.Charge, counter *algorithm.Counter, now int64) int64 {
	if c.Mode != store.Partial {
		return c.Cost
	}
	remaining, _ := c.Rule.Report(counter, now)
	return min(c.Cost, max(remaining, 1))
}
