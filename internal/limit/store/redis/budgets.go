package redis

import (
	"cmp"
	"context"
	"crypto/rand"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// lossReportDelay is how long TakeLoss waits, in order to gather the losses of all lanes into
	// one report.
	lossReportDelay = 500 * time.Millisecond
	// saveEvery is the interval between saves of the node's copy of the budgets. One shard of the
	// copy is swept at each save, so all are swept every 16 seconds.
	saveEvery = 500 * time.Millisecond
	// longestPause is how long the process may be suspended, and still assume that it is the only
	// node.
	longestPause = 1500 * time.Millisecond
)

// budgets makes windows of a day or longer survive a loss of Redis's data. The node keeps a copy of
// every such counter. It learns of its own charges from their replies, and of the other nodes'
// charges from a scan. A background loop for each lane, the keeper, notices when Redis has lost
// data, and restores the copy.
type budgets struct {
	store *Store
	// node is the name under which this node sends its heartbeats for budgets to Redis. It lasts as
	// long as the data dir.
	node   string
	copies copies
	// tracked holds the budgets' tables that Track was last given, by name.
	tracked atomic.Pointer[map[string]store.Counted]
	// roster is the number of nodes with budgets that Redis listed at the last heartbeat, including
	// nodes that stopped recently.
	roster atomic.Int64
	// awakeAt is when the process was last seen to run.
	awakeAt atomic.Pointer[time.Time]
	// file is nil without a data dir.
	file        *checkpoint
	onSaveError func(error)

	mu   sync.Mutex
	loss store.Loss
	// lossAt is when the loss that has yet to be reported was found, and lostAt is when the latest
	// loss was found.
	lossAt, lostAt time.Time
}

// openBudgets creates each lane's keeper of budgets, and loads the saved copy of the budgets if
// there is a data dir.
func openBudgets(s *Store, options Options) (*budgets, error) {
	b := &budgets{store: s, node: "n" + rand.Text()[:15], onSaveError: options.OnSaveError}
	b.copies.maxPerShard = cmp.Or(options.MaxKeys, DefaultMaxKeys)/shardCount + 1
	b.awakeAt.Store(new(time.Now()))
	b.tracked.Store(&map[string]store.Counted{})
	for _, l := range s.lanes {
		l.keeper = newKeeper(b, l)
	}
	if options.DataDir == "" {
		return b, nil
	}
	var err error
	b.file, err = openCheckpoint(b, options.DataDir, options.SaveGate)
	return b, err
}

func (b *budgets) start(stop context.Context, running *sync.WaitGroup) {
	for _, l := range b.store.lanes {
		running.Go(func() { l.keeper.run(stop) })
	}
	running.Go(func() { b.saveAndSweep(stop) })
	running.Go(func() { b.watchForPauses(stop) })
}

// watchForPauses notices when the process was suspended. The node then stops assuming that its copy
// of the budgets equals what Redis has, since other nodes may have started and spent in the
// meantime.
func (b *budgets) watchForPauses(stop context.Context) {
	for sleep.For(stop, beatEvery) == nil {
		if b.wasPaused() {
			for _, l := range b.store.lanes {
				l.keeper.exactTables.Store(nil)
			}
		}
		b.awakeAt.Store(new(time.Now()))
	}
}

func (b *budgets) wasPaused() bool { return time.Since(*b.awakeAt.Load()) > longestPause }

// saveAndSweep saves the node's copy of the budgets and drops its expired counters, at intervals
// until the store is closed.
func (b *budgets) saveAndSweep(stop context.Context) {
	for round := 0; ; round++ {
		if err := b.file.save(); err != nil && b.onSaveError != nil {
			b.onSaveError(err)
		}
		if sleep.For(stop, saveEvery) != nil {
			return
		}
		b.copies.sweep(uint8(round%shardCount), b.store.now())
	}
}

// Track implements store.Durable. It may block for up to a second.
func (b *budgets) Track(tables []store.Counted) {
	tracked := map[string]store.Counted{}
	for _, t := range tables {
		if t.Rule.IsBudget() {
			tracked[t.Table.Name] = t
		}
	}
	before := b.tracked.Swap(&tracked)
	if len(tracked) == 0 || maps.EqualFunc(*before, tracked, func(_, _ store.Counted) bool { return true }) {
		return
	}
	began := time.Now()
	for _, l := range b.store.lanes {
		l.keeper.wake()
	}
	isUnsettled := func(l *lane) bool { return l.downError() == nil && !l.keeper.hasSettled(&tracked) }
	for slices.ContainsFunc(b.store.lanes, isUnsettled) && time.Since(began) < claimLife {
		time.Sleep(time.Millisecond)
	}
}

// Recall implements store.Durable. It reads only the node's copy.
func (b *budgets) Recall(c *store.Charge) store.Recalled {
	at := budgetHash(c.Table, c.Rule, shardOf(&c.Key))
	u, evictions := b.copies.get(&at, fieldOf(&c.Key))
	isCovered := u != usage{} || evictions == 0
	r := store.Recalled{IsExact: isCovered && b.store.lanes[b.store.laneOf(c)].keeper.hasExactCopy(c.Table)}

	// The copy of a sliding log has only its total, which counts in full until the newest entry
	// expires, as in a fixed window.
	rule := *c.Rule
	now := b.store.now()
	if rule.Kind == algorithm.SlidingLog {
		rule = algorithm.Rule{Kind: algorithm.FixedWindow, Limit: rule.Limit, Period: rule.Period}
	}
	counter := algorithm.Counter{State: algorithm.State{u.expires, u.used, u.previous}}
	rule.Advance(&counter, now)
	if c.Rule.Kind != algorithm.SlidingLog {
		r.Wait = max(rule.Wait(&counter, now, c.Cost+c.Floor), 0)
	}
	rule.Limit = algorithm.MaxAmount
	remaining, reset := rule.Report(&counter, now)
	r.Used = algorithm.MaxAmount - remaining
	r.Reset = reset
	return r
}

// Roster implements store.Durable.
func (b *budgets) Roster() int {
	roster := int(b.roster.Load())
	if roster == 0 {
		return 0
	}
	return max(roster, b.store.Health().Nodes)
}

// noteLoss records a loss of Redis's data after which this node has restored its copy, for TakeLoss
// and LostAt.
func (b *budgets) noteLoss(loss store.Loss) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.loss.Copied += loss.Copied
	b.loss.Restored += loss.Restored
	if b.lossAt.IsZero() {
		b.lossAt = time.Now()
	}
	b.lostAt = time.Now()
}

// noteLossTime records the time of a loss of data that a heartbeat reported, even if only other
// nodes had anything to restore.
func (b *budgets) noteLossTime(at time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if at.After(b.lostAt) {
		b.lostAt = at
	}
}

// LostAt implements store.Durable.
func (b *budgets) LostAt() time.Time {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.lostAt
}

// TakeEvictions implements store.Durable.
func (b *budgets) TakeEvictions() int64 { return b.copies.unreported.Swap(0) }

// TakeLoss implements store.Durable.
func (b *budgets) TakeLoss() (store.Loss, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.lossAt.IsZero() || len(b.store.lanes) > 1 && time.Since(b.lossAt) < lossReportDelay {
		return store.Loss{}, false
	}
	loss := b.loss
	b.loss = store.Loss{}
	b.lossAt = time.Time{}
	return loss, true
}
