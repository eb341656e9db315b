// Package reload keeps what belongs to the policy in force in step with it: the
// extractor of attributes with its keys, and the rows of its lookup.
package reload

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/filewatch"
	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/httpattrs"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/region"
)

// Policy is an engine's. It is safe for concurrent use.
type Policy struct {
	Engine    *engine.Engine
	events    *event.Sink
	region    region.Options
	extractor atomic.Pointer[httpattrs.Extractor]

	mu        sync.Mutex
	stopRows  func()
	following sync.WaitGroup
}

// Start makes the engine. Close the result when done, even after an error.
func Start(options engine.Options) (*Policy, error) {
	e, err := engine.Open(options)
	l := &Policy{Engine: e, events: options.Events, region: options.Region, stopRows: func() {}}
	if err != nil {
		return l, err
	}
	return l, l.adoptWithRows(options.Policy)
}

// Set swaps in a policy that no control plane sent. After an error the old one stays.
func (l *Policy) Set(p *policy.Policy) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	err := l.adoptWithRows(p)
	if err == nil {
		l.Engine.SetPolicy(p)
	}
	return err
}

// SetPlan is Set for a control plane's versions, whose rows the caller looks after.
func (l *Policy) SetPlan(plan engine.Plan) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	err := l.adopt(plan.Enforced.Policy)
	if err == nil {
		l.Engine.SetPlan(plan)
	}
	return err
}

// Accepts says why this node could not enforce a policy.
func (l *Policy) Accepts(p *policy.Policy) error {
	_, err := l.extractorFor(p)
	return err
}

// Extractor is that of the enforced policy.
func (l *Policy) Extractor() *httpattrs.Extractor { return l.extractor.Load() }

// Close stops following the rows, and closes the engine.
func (l *Policy) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.stopRows()
	l.following.Wait()
	l.Engine.Close()
}

func (l *Policy) extractorFor(p *policy.Policy) (*httpattrs.Extractor, error) {
	if err := l.region.CheckPolicy(p); err != nil {
		return nil, err
	}
	return httpattrs.New(p.Sources, l.Extractor(), l.events.Failure(event.KeysUnavailable))
}

func (l *Policy) adopt(p *policy.Policy) error {
	x, err := l.extractorFor(p)
	if err == nil {
		l.extractor.Store(x)
		l.stopRows()
	}
	return err
}

func (l *Policy) adoptWithRows(p *policy.Policy) error {
	if p.NeedsTable() {
		return fmt.Errorf("the lookup has no file, and its table, %s, is a control plane's", p.Lookup.Table)
	}
	if err := l.adopt(p); err != nil {
		return err
	}
	var ctx context.Context
	ctx, l.stopRows = context.WithCancel(context.Background())
	if p.Lookup != nil {
		l.following.Go(func() { l.followRows(ctx, p.Lookup) })
	}
	if p.KeyFile() != "" {
		x := l.Extractor()
		l.following.Go(func() { l.followKeys(ctx, p, x) })
	}
	return nil
}

// followKeys replaces x, the policy's extractor, whenever its key file changes, so that a
// key which is taken out of the file stops working.
func (l *Policy) followKeys(ctx context.Context, p *policy.Policy, x *httpattrs.Extractor) {
	onError := l.events.Failure(event.KeysUnavailable)
	reload := func(content []byte) error {
		sources, warnings, err := p.SourcesWithKeys(content)
		if err != nil {
			return err
		}
		next, err := httpattrs.New(sources, x, onError)
		if err != nil {
			return err
		}
		// The extractor of a later policy stays.
		if l.extractor.CompareAndSwap(x, next) {
			x = next
		}
		for _, warning := range warnings {
			l.events.Warning(event.PolicyWarning)(p.KeyFile() + ": " + warning)
		}
		return nil
	}
	filewatch.One(p.KeyFile(), yamlfile.ReadFile).Follow(ctx, nil, func(files []filewatch.File, err error) {
		if err == nil {
			err = reload(files[0].Content)
		}
		if err != nil {
			onError(fmt.Errorf("reload %s, whose last good keys stay: %w", p.KeyFile(), err))
		}
	})
}

// followRows starts from no content, so that it misses no change since the policy was read.
func (l *Policy) followRows(ctx context.Context, lookup *policy.Lookup) {
	filewatch.One(lookup.File(), policy.ReadRows).Follow(ctx, nil, func(files []filewatch.File, err error) {
		if err == nil {
			err = lookup.SetRows(files[0].Content)
		}
		AnnounceRows(l.events, lookup.File(), lookup.Len(), err)
		if err == nil {
			WarnOfRows(l.events, lookup)
		}
	})
}

// WarnOfRows logs the doubts about the rows that a lookup has just loaded.
func WarnOfRows(events *event.Sink, lookup *policy.Lookup) {
	for _, warning := range lookup.Warnings() {
		events.Warning(event.PolicyWarning)("the lookup's rows: " + warning)
	}
}

// AnnounceRows says how a load of a lookup's file went.
func AnnounceRows(events *event.Sink, file string, rows int, err error) {
	if err != nil {
		events.Emit(
			slog.LevelError,
			event.RowsRejected,
			slog.String("file", file),
			slog.Int("keeping_rows", rows),
			slog.Any("error", err),
		)
	} else {
		events.Emit(slog.LevelInfo, event.RowsLoaded, slog.String("file", file), slog.Int("rows", rows))
	}
}
