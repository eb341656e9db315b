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
	// DefaultFalsePositives is the share of absent ids that a filter may pass.
	DefaultFalsePositives = 0.01

	maxIDs = 50_000_000
	// A node sends its latest additions again whenever the shared level may have lost some.
	maxRemembered = 100_000
	eraEvery      = 250 * time.Millisecond
	// settleTime lets every node do so, and commits in progress end, before the ids are listed anew.
	settleTime     = 3 * time.Second
	trustLongerFor = 24 * time.Hour
	loadRetry      = 5 * time.Second
	// loadTimeout ends a listing that hangs.
	loadTimeout = 10 * time.Minute
)

// FilterOptions configure a Filter. Shared may be nil.
type FilterOptions struct {
	Name           string
	Shared         Shared
	List           func(ctx context.Context, add func(id string)) error
	FalsePositives float64
	ReloadEvery    time.Duration
	// OnLoad hears how each listing went.
	OnLoad func(ids int, err error)
}

// Filter knows which ids are certain not to exist. Each node has a Bloom filter of
// the ids listed, and asks the shared one of additions before it refuses any.
type Filter struct {
	options   FilterOptions
	additions Additions
	reload    chan struct{}
	listed    atomic.Pointer[listing]
	// era is the latest that this node has sent its additions in, or nil.
	era atomic.Pointer[string]
	// unsent says that some have failed to arrive.
	unsent atomic.Bool

	mu         sync.Mutex
	remembered []uint64

	stop    context.CancelFunc
	running sync.WaitGroup
}

// listing is whole only together with the additions of its era.
type listing struct {
	*bloom.BloomFilter
	era string
	ids int
	// longer is an earlier listing of more ids, which still pass, since a list may have been cut short.
	longer *listing
	made   time.Time
}

func (l *listing) has(hash uint64) bool {
	return l != nil && (l.Test(binary.LittleEndian.AppendUint64(make([]byte, 0, 8), hash)) || l.longer.has(hash))
}

// follow gives the listing that the next is compared with.
func (l *listing) follow(last *listing) *listing {
	if last == nil || l.ids >= last.ids || time.Since(last.made) > trustLongerFor {
		return l
	}
	l.longer = last
	return last
}

// NewFilter lists the ids in the background. Close it when done.
func NewFilter(options FilterOptions) *Filter {
	f := &Filter{options: options, additions: &localAdditions{}, reload: make(chan struct{}, 1)}
	if options.Shared != nil {
		f.additions = options.Shared.Additions(options.Name)
	}
	var ctx context.Context
	ctx, f.stop = context.WithCancel(context.Background())
	f.running.Go(func() { f.keepSending(ctx) })
	f.running.Go(func() { f.keepListing(ctx) })
	return f
}

// Succeed takes over the additions of a filter that this one replaces.
func (f *Filter) Succeed(ctx context.Context, old *Filter) {
	old.mu.Lock()
	hashes := old.remembered
	old.mu.Unlock()
	_ = f.add(ctx, hashes) // they are sent again
}

// Close waits for a listing to end.
func (f *Filter) Close() {
	f.stop()
	f.running.Wait()
}

// MayHave is false only for an id that was neither listed nor added.
func (f *Filter) MayHave(ctx context.Context, id string) bool {
	hash := xxhash.Sum64String(id)
	l := f.listed.Load()
	if l == nil || f.unsent.Load() || l.has(hash) {
		return true
	}
	has, era, err := f.additions.Has(ctx, hash)
	return has || err != nil || era != l.era
}

// IDs is how many were listed, and 0 until they are.
func (f *Filter) IDs() int {
	if l := f.listed.Load(); l != nil {
		return l.ids
	}
	return 0
}

// Add makes every node pass the ids. After an error it goes on trying.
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

// Reload has the ids listed again soon.
func (f *Filter) Reload() {
	select {
	case f.reload <- struct{}{}:
	default:
	}
}

func (f *Filter) keepSending(ctx context.Context) {
	for ; ctx.Err() == nil; _ = sleep.For(ctx, eraEvery) {
		era, err := f.additions.Era(ctx)
		known := f.era.Load()
		isNew := known == nil || *known != era
		if err != nil || !isNew && !f.unsent.Load() {
			continue
		}
		// Until they have arrived, no listing is whole.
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

func (f *Filter) keepListing(ctx context.Context) {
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
		settled, due = *era, time.After(f.options.ReloadEvery)
		if err == nil {
			longest = l.follow(longest)
			f.listed.Store(l)
		} else {
			// The ids have changed in ways that are not known.
			f.listed.Store(nil)
			due = time.After(min(loadRetry, f.options.ReloadEvery))
		}
		if f.options.OnLoad != nil && ctx.Err() == nil {
			f.options.OnLoad(f.IDs(), err)
		}
	}
}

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
	// The rest of the rate is left for the additions, and a longer listing.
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

// localAdditions are those of a node with no fleet. Their one era is the empty one.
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
