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
	// lossReportDelay gathers the losses of all lanes into one report.
	lossReportDelay = 500 * time.Millisecond
	// A shard of the copy is swept at each save, and so all of them every 16 seconds.
	saveEvery = 500 * time.Millisecond
	// longestPause is how long a process may not run, and still take itself to be alone.
	longestPause = 1500 * time.Millisecond
)

// budgets makes windows of a day or longer outlive Redis. The node keeps a copy of every such
// counter: from the replies to its own charges at once, and from a scan for the other nodes'.
// Each lane's keeper notices when Redis has lost data, and puts the copy back.
type budgets struct {
	store *Store
	// node names this one in the markers. It lasts as long as the data dir.
	node    string
	copies  copies
	tracked atomic.Pointer[map[string]store.Counted]
	roster  atomic.Int64
	// awakeAt is when the process was last seen to run.
	awakeAt atomic.Pointer[time.Time]
	// file is nil without a data dir.
	file        *checkpoint
	onSaveError func(error)

	mu   sync.Mutex
	loss store.Loss
	// lossAt is when the loss that has yet to be reported was found, and lostAt when the last one was.
	lossAt, lostAt time.Time
}

func openBudgets(s *Store, options Options) (*budgets, error) {
	b := &budgets{store: s, node: "n" + rand.Text()[:15], onSaveError: options.OnSaveError}
	b.copies.most = cmp.Or(options.MaxKeys, DefaultMaxKeys)/shardCount + 1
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
	running.Go(func() { b.keepUp(stop) })
	running.Go(func() { b.watchForPauses(stop) })
}

// watchForPauses makes a process that was suspended forget that it was alone, since other nodes
// may have come and spent meanwhile.
func (b *budgets) watchForPauses(stop context.Context) {
	for sleep.For(stop, beatEvery) == nil {
		if b.wasPaused() {
			for _, l := range b.store.lanes {
				l.keeper.known.Store(nil)
			}
		}
		b.awakeAt.Store(new(time.Now()))
	}
}

func (b *budgets) wasPaused() bool { return time.Since(*b.awakeAt.Load()) > longestPause }

func (b *budgets) keepUp(stop context.Context) {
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

// Track implements store.Durable.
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
	isUnsettled := func(l *lane) bool { return l.refusal() == nil && !l.keeper.hasSettled(&tracked) }
	for slices.ContainsFunc(b.store.lanes, isUnsettled) && time.Since(began) < claimLife {
		time.Sleep(time.Millisecond)
	}
}

// Recall implements store.Durable.
func (b *budgets) Recall(c *store.Charge) store.Recalled {
	at := budgetHash(c.Table, c.Rule, shardOf(&c.Key))
	u, evictions := b.copies.get(&at, fieldOf(&c.Key))
	isCovered := u != usage{} || evictions == 0
	r := store.Recalled{IsExact: isCovered && b.store.lanes[b.store.laneOf(c)].keeper.knowsAllOf(c.Table)}

	// The record of a log has no entries, and counts whole until the newest has expired.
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

// hearOfLoss takes the time of a loss that other nodes have made good.
func (b *budgets) hearOfLoss(at time.Time) {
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
