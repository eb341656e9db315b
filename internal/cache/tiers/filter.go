package tiers

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bits-and-blooms/bitset"
	"github.com/bits-and-blooms/bloom/v3"
	"github.com/cespare/xxhash/v2"

	"github.com/weirhq/weir/internal/base/sleep"
)

const (
	// DefaultFalsePositives is the default for the fraction of absent ids that a filter may pass.
	DefaultFalsePositives = 0.01

	maxIDs = 50_000_000
	// maxRemembered is how many of its latest additions a node remembers, in order to send them
	// again when the shared tier may have lost them.
	maxRemembered = 100_000
	// eraEvery is how often a node checks whether the shared tier may have lost added ids.
	eraEvery = 250 * time.Millisecond
	// settleTime is how long a node waits to list the ids after the shared tier may have lost added
	// ones. It gives every node time to resend its additions, and commits in progress time to
	// finish.
	settleTime = 3 * time.Second
	// trustLongerFor is how long the ids of an earlier listing still pass after later listings have
	// fewer ids.
	trustLongerFor = 24 * time.Hour
	loadRetry      = 5 * time.Second
	// loadTimeout ends a listing that hangs.
	loadTimeout = 10 * time.Minute
)

// FilterOptions configure a Filter. List, FalsePositives and ReloadEvery are required.
type FilterOptions struct {
	// Name identifies the filter in the shared tier.
	Name string
	// Shared holds the additions of all nodes. If it is nil, additions are kept in this node's
	// memory.
	Shared Shared
	// List must call add with every id that exists, and must not call it concurrently.
	List func(ctx context.Context, add func(id string)) error
	// FalsePositives is the largest fraction of absent ids that may pass.
	FalsePositives float64
	// ReloadEvery is the time between listings.
	ReloadEvery time.Duration
	// OnLoad, if not nil, is called after each listing with the number of ids, or with the error.
	OnLoad func(ids int, err error)
}

// Filter tells which ids are certain not to exist. Each node builds its own Bloom filter from a
// listing of the ids. Before it rejects an id, it also checks a shared Bloom filter of the ids that
// were added since. A Filter is safe for concurrent use.
type Filter struct {
	options   FilterOptions
	additions Additions
	reload    chan struct{}
	// listed is the Bloom filter from the latest call of List. While it is nil, every id passes.
	listed atomic.Pointer[listing]
	// era is the value of Additions.Era when this node last resent its added ids, or nil before the
	// first time.
	era atomic.Pointer[string]
	// unsent is true while some of this node's additions have failed to reach the shared tier.
	unsent atomic.Bool

	mu sync.Mutex
	// remembered holds the hashes of the ids that this node added most recently.
	remembered []uint64

	stop    context.CancelFunc
	running sync.WaitGroup
}

// listing is a Bloom filter of the ids that one call of List gave. It covers all existing ids only
// together with the shared additions, and only while Additions.Era still returns era.
type listing struct {
	*bloom.BloomFilter
	era string
	ids int
	// longer is an earlier listing that had more ids, or nil. Its ids still pass, in case this
	// listing was cut short.
	longer *listing
	made   time.Time
}

func (l *listing) has(hash uint64) bool {
	return l != nil && (l.Test(binary.LittleEndian.AppendUint64(make([]byte, 0, 8), hash)) || l.longer.has(hash))
}

// follow compares l with last, the longest recent listing, and links last to l if l has fewer ids.
// It returns the listing that the next one must be compared with.
func (l *listing) follow(last *listing) *listing {
	if last == nil || l.ids >= last.ids || time.Since(last.made) > trustLongerFor {
		return l
	}
	l.longer = last
	return last
}

// NewFilter returns a filter, and starts to list the ids in the background. The filter passes every
// id until the listing is complete. Call Close when done.
func NewFilter(options FilterOptions) *Filter {
	f := &Filter{options: options, additions: &localAdditions{}, reload: make(chan struct{}, 1)}
	if options.Shared != nil {
		f.additions = options.Shared.Additions(options.Name)
	}
	var ctx context.Context
	ctx, f.stop = context.WithCancel(context.Background())
	f.running.Go(func() { f.sendLoop(ctx) })
	f.running.Go(func() { f.listLoop(ctx) })
	return f
}

// InheritAdditions adds the ids that were recently added to old, which f replaces. It blocks like
// Add.
func (f *Filter) InheritAdditions(ctx context.Context, old *Filter) {
	old.mu.Lock()
	hashes := old.remembered
	old.mu.Unlock()
	_ = f.add(ctx, hashes) // after a failure, they are sent again in the background
}

// Close stops the background work. It cancels any listing in progress, and waits for it to return.
func (f *Filter) Close() {
	f.stop()
	f.running.Wait()
}

// MayHave reports whether id may exist. It returns false only for an id that was neither listed nor
// added. For an id that was not listed, it blocks to ask the shared tier, and returns true if that
// fails.
func (f *Filter) MayHave(ctx context.Context, id string) bool {
	hash := xxhash.Sum64String(id)
	l := f.listed.Load()
	if l == nil || f.unsent.Load() || l.has(hash) {
		return true
	}
	has, era, err := f.additions.Has(ctx, hash)
	return has || err != nil || era != l.era
}

// IDs returns the number of ids in the current listing, or 0 if there is none.
func (f *Filter) IDs() int {
	if l := f.listed.Load(); l != nil {
		return l.ids
	}
	return 0
}

// Add makes every node pass the ids, and blocks until the shared tier has them. After an error they
// are sent again in the background.
func (f *Filter) Add(ctx context.Context, ids ...string) error {
	hashes := make([]uint64, len(ids))
	for i, id := range ids {
		hashes[i] = xxhash.Sum64String(id)
	}
	return f.add(ctx, hashes)
}

func (f *Filter) add(ctx context.Context, hashes []uint64) error {
	f.mu.Lock()
	f.remembered = append(f.remembered, hashes...)
	f.remembered = f.remembered[max(len(f.remembered)-maxRemembered, 0):]
	f.mu.Unlock()
	if err := f.additions.Add(ctx, hashes); err != nil {
		f.unsent.Store(true)
		return fmt.Errorf("add to the shared filter, which will be tried again: %w", err)
	}
	return nil
}

// Reload asks for the ids to be listed again. It does not wait for the listing.
func (f *Filter) Reload() {
	select {
	case f.reload <- struct{}{}:
	default:
	}
}

// sendLoop resends this node's recently added ids after a failed send, or when the shared tier may
// have lost them, until ctx ends. A possible loss also starts a new listing.
func (f *Filter) sendLoop(ctx context.Context) {
	for ; ctx.Err() == nil; _ = sleep.For(ctx, eraEvery) {
		era, err := f.additions.Era(ctx)
		known := f.era.Load()
		isNew := known == nil || *known != era
		if err != nil || !isNew && !f.unsent.Load() {
			continue
		}
		// Until the remembered additions have arrived, no listing is complete, so every id must
		// pass.
		whole := f.listed.Swap(nil)
		f.unsent.Store(false)
		f.mu.Lock()
		hashes := f.remembered
		f.mu.Unlock()
		if f.additions.Add(ctx, hashes) != nil {
			f.unsent.Store(true)
		} else if isNew {
			f.era.Store(&era)
			f.Reload()
			continue
		}
		f.listed.CompareAndSwap(nil, whole)
	}
}

// listLoop lists the ids on schedule and on request, until ctx ends.
func (f *Filter) listLoop(ctx context.Context) {
	var due <-chan time.Time
	var longest *listing
	settled := ""
	for {
		select {
		case <-ctx.Done():
			return
		case <-f.reload:
		case <-due:
		}
		era := f.era.Load()
		if era == nil || *era != settled && sleep.For(ctx, settleTime) != nil {
			continue
		}
		l, err := f.list(ctx, *era)
		settled = *era
		due = time.After(f.options.ReloadEvery)
		if err == nil {
			longest = l.follow(longest)
			f.listed.Store(l)
		} else {
			// The previous listing may be outdated by now, so every id passes until a retry
			// succeeds.
			f.listed.Store(nil)
			due = time.After(min(loadRetry, f.options.ReloadEvery))
		}
		if f.options.OnLoad != nil && ctx.Err() == nil {
			f.options.OnLoad(f.IDs(), err)
		}
	}
}

// list calls the List option once, and builds a Bloom filter of the ids. era is the current value
// of Additions.Era.
func (f *Filter) list(ctx context.Context, era string) (*listing, error) {
	ctx, cancel := context.WithTimeout(ctx, loadTimeout)
	defer cancel()
	var hashes []uint64
	err := f.options.List(ctx, func(id string) {
		if len(hashes) > maxIDs {
			cancel()
		} else {
			hashes = append(hashes, xxhash.Sum64String(id))
		}
	})
	switch {
	case len(hashes) > maxIDs:
		return nil, errors.New("there are more than 50 million ids")
	case err != nil:
		return nil, err
	case len(hashes) == 0:
		return nil, errors.New("no id is listed, which is more likely a fault than the truth")
	}
	// The listing gets a third of the false-positive rate. The rest is left for the additions and
	// for an earlier, longer listing.
	l := &listing{
		BloomFilter: bloom.NewWithEstimates(uint(max(len(hashes), 1000)), f.options.FalsePositives/3),
		era:         era,
		ids:         len(hashes),
		made:        time.Now(),
	}
	var bytes [8]byte
	for _, hash := range hashes {
		l.Add(binary.LittleEndian.AppendUint64(bytes[:0], hash))
	}
	return l, nil
}

// localAdditions implements Additions in memory, for a filter without a shared tier. It never loses
// additions, so its era is always the empty string.
type localAdditions struct {
	mu   sync.RWMutex
	bits bitset.BitSet
}

func (*localAdditions) Era(context.Context) (string, error) { return "", nil }

func (a *localAdditions) Add(_ context.Context, hashes []uint64) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, hash := range hashes {
		for _, bit := range Positions(hash) {
			a.bits.Set(uint(bit))
		}
	}
	return nil
}

func (a *localAdditions) Has(_ context.Context, hash uint64) (bool, string, error) {
	a.mu.RLock()
	defer a.mu.RUnlock()
	for _, bit := range Positions(hash) {
		if !a.bits.Test(uint(bit)) {
			return false, "", nil
		}
	}
	return true, "", nil
}
