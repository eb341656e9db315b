package cache

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/weirhq/weir/internal/cache/tiers"
)

// FilterOptions configure a [Filter]. List is required.
type FilterOptions struct {
	// List must call add with every id that exists, and must not call it concurrently. List runs in
	// the background: shortly after the start, every ReloadEvery, and whenever Redis may have lost
	// data. A listing with no ids, or with more than 50 million, counts as a failure.
	List func(ctx context.Context, add func(id string)) error
	// ReloadEvery is the time between listings. The default is one hour.
	ReloadEvery time.Duration
	// OnLoad, if not nil, is called after each listing with the number of ids, or with the error.
	// After an error the filter passes every id until a retry succeeds.
	OnLoad func(ids int, err error)
	// FalsePositives is the largest fraction of absent ids that the filter may pass. It must be at
	// least 0.000001 and below 1. The default is 0.01.
	FalsePositives float64

	// Shared is the tier through which processes see each other's additions. It is required if ids
	// are added through more than one process.
	Shared Shared
	// Name identifies the filter: filters with the same Name on the same Shared tier see each
	// other's additions. It is required with Shared, and must then be 1 to 64 letters, digits,
	// dots, underscores or hyphens.
	Name string
}

// A Filter is a Bloom filter of the ids that exist. Set as [Options.Filter], it keeps requests for
// made-up ids away from the loader. It passes every id until the first listing is complete, and
// whenever it may be out of date. A Filter is safe for concurrent use.
type Filter struct{ filter *tiers.Filter }

// NewFilter returns a filter and starts to list the ids in the background, without waiting for the
// result. It returns an error if the options are invalid. Call [Filter.Close] when done.
func NewFilter(o FilterOptions) (*Filter, error) {
	isValidRate := o.FalsePositives == 0 || o.FalsePositives >= 1e-6 && o.FalsePositives < 1
	if o.List == nil || o.ReloadEvery < 0 || !isValidRate {
		return nil, errors.New(
			"cache: a filter needs List, a ReloadEvery that is not negative, and FalsePositives from 0.000001 to below 1",
		)
	}
	shared, err := sharedTier(o.Shared, o.Name)
	if err != nil {
		return nil, err
	}
	return &Filter{tiers.NewFilter(tiers.FilterOptions{
		Name:           o.Name,
		Shared:         shared,
		List:           o.List,
		OnLoad:         o.OnLoad,
		FalsePositives: cmp.Or(o.FalsePositives, tiers.DefaultFalsePositives),
		ReloadEvery:    cmp.Or(o.ReloadEvery, time.Hour),
	})}, nil
}

// Add records new ids. Call it before committing the transaction that creates them. It blocks until
// the shared tier, if there is one, has the ids. Once Add has returned nil, no node rejects them.
//
// After an error, the ids are sent again in the background. Until they arrive, another node that
// can still reach Redis may reject them.
func (f *Filter) Add(ctx context.Context, ids ...string) error {
	return wrap(f.filter.Add(ctx, ids...))
}

// MayHave reports whether id may exist. It returns false only for an id that was neither listed nor
// added. For an id that was not listed, it blocks to ask the shared tier, and returns true if that
// fails.
func (f *Filter) MayHave(ctx context.Context, id string) bool { return f.filter.MayHave(ctx, id) }

// Close stops the filter's background work. It cancels any listing in progress, and waits for
// [FilterOptions.List] to return.
func (f *Filter) Close() { f.filter.Close() }
