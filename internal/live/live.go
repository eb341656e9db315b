// Package live keeps what belongs to the policy in force in step with it: the
// extractor of attributes, and the rows of its lookup.
package live

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/weirhq/weir/internal/engine"
	"github.com/weirhq/weir/internal/event"
	"github.com/weirhq/weir/internal/extract"
	"github.com/weirhq/weir/internal/policy"
	"github.com/weirhq/weir/internal/region"
	"github.com/weirhq/weir/internal/watch"
)

// Policy is an engine's. It is safe for concurrent use.
type Policy struct {
	Engine    *engine.Engine
	events    *event.Sink
	region    region.Options
	extractor atomic.Pointer[extract.Extractor]

	mu        sync.Mutex
	stopRows  func()
	following sync.WaitGroup
}

// Start makes the engine. Close the result when done, even after an error.
func Start(options engine.Options) (*Policy, error) {
	l := &Policy{Engine: engine.New(options), events: options.Events, region: options.Region, stopRows: func() {}}
	return l, l.adopt(options.Policy)
}

// Set swaps the policy. After an error the old one stays.
func (l *Policy) Set(p *policy.Policy) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	err := l.adopt(p)
	if err == nil {
		l.Engine.SetPolicy(p)
	}
	return err
}

// Extractor is that of the policy in force.
func (l *Policy) Extractor() *extract.Extractor { return l.extractor.Load() }

// Close stops following the rows, and closes the engine.
func (l *Policy) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.stopRows()
	l.following.Wait()
	l.Engine.Close()
}

func (l *Policy) adopt(p *policy.Policy) error {
	if err := l.region.CheckPolicy(p); err != nil {
		return err
	}
	x, err := extract.New(p.Sources, l.Extractor(), l.events.Failure(event.KeysUnavailable))
	if err != nil {
		return err
	}
	l.extractor.Store(x)
	if l.stopRows(); p.Lookup != nil {
		var ctx context.Context
		ctx, l.stopRows = context.WithCancel(context.Background())
		l.following.Go(func() { l.followRows(ctx, p.Lookup) })
	}
	return nil
}

// followRows starts from no content, so that it misses no change since the policy was read.
func (l *Policy) followRows(ctx context.Context, lookup *policy.Lookup) {
	file := slog.String("file", lookup.File())
	watch.One(lookup.File(), policy.ReadRows).Follow(ctx, nil, func(files []watch.File, err error) {
		if err == nil {
			err = lookup.SetRows(files[0].Content)
		}
		if err != nil {
			l.events.Emit(slog.LevelError, event.RowsRejected, file, slog.Int("keeping_rows", lookup.Len()), slog.Any("error", err))
		} else {
			l.events.Emit(slog.LevelInfo, event.RowsLoaded, file, slog.Int("rows", lookup.Len()))
		}
	})
}
