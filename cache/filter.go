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
	// List calls add with every id that exists, from one goroutine. It runs in the background:
	// at the start, every ReloadEvery (an hour), and whenever Redis may have lost data.
	List        func(ctx context.Context, add func(id string)) error
	ReloadEvery time.Duration
	// OnLoad hears how each listing went.
	OnLoad func(ids int, err error)
	// FalsePositives is the most of absent ids that pass, 0.01 by default.
	FalsePositives float64

	// Shared is required if ids are added through more than one process. Filters of one Name are then one filter.
	Shared Shared
	Name   string
}

// Filter is a Bloom filter of the ids that exist, which keeps requests for made-up
// ones from the loader. It passes every id until it is loaded, and whenever it is
// in doubt. It is safe for concurrent use.
type Filter struct{ filter *tiers.Filter }

// NewFilter starts to list the ids. Close it when done.
func NewFilter(o FilterOptions) (*Filter, error) {
	if isRate := o.FalsePositives == 0 ||
		o.FalsePositives >= 1e-6 && o.FalsePositives < 1; o.List == nil || o.ReloadEvery < 0 ||
		!isRate {
		return nil, errors.New(
			"cache: a filter needs List, a ReloadEvery that is not negative, and FalsePositives from 0.000001 to below 1",
		)
	}
	shared, err := sharedTier(o.Shared, o.Name)
	if err != nil {
		return nil, err
	}
	return &Filter{tiers.NewFilter(tiers.FilterOptions{
		Name:   o.Name,
		Shared: shared,
		List:   o.List,
		OnLoad: o.OnLoad,
		FalsePositives: cmp.Or(
			o.FalsePositives,
			tiers.DefaultFalsePositives,
		),
		ReloadEvery: cmp.Or(o.ReloadEvery, time.Hour),
	})}, nil
}

// Add comes before the commit that creates the ids. Once it has succeeded, no node
// refuses them. After an error it goes on trying, and until it gets through, a
// node that can still reach Redis may.
func (f *Filter) Add(ctx context.Context, ids ...string) error {
	return wrap(f.filter.Add(ctx, ids...))
}

// MayHave is false only for an id that was neither listed nor added.
func (f *Filter) MayHave(ctx context.Context, id string) bool { return f.filter.MayHave(ctx, id) }

// Close waits for a listing in progress to end.
func (f *Filter) Close() { f.filter.Close() }
