// Package reload swaps an engine's policy together with the things that depend on the policy: the
// extractor of attributes from HTTP requests, the extractor's key file, and the rows of the
// policy's lookup. It watches the key file and the lookup's file, and reloads them when they
// change.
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

// Policy holds an engine and the extractor for the policy that the engine enforces. It is safe for
// concurrent use.
type Policy struct {
	// Engine decides requests. Change its policy only through Set or SetPlan, so that the extractor
	// changes with it.
	Engine    *engine.Engine
	events    *event.Sink
	region    region.Options
	extractor atomic.Pointer[httpattrs.Extractor]

	mu sync.Mutex
	// stopFollowing stops the goroutines that watch the current policy's files, and following waits
	// for them.
	stopFollowing func()
	following     sync.WaitGroup
}

// Start opens an engine, builds the extractor for its policy, and starts watching the policy's
// files. It may block as engine.Open does. Close the result when done, even after an error.
func Start(options engine.Options) (*Policy, error) {
	e, err := engine.Open(options)
	r := &Policy{Engine: e, events: options.Events, region: options.Region, stopFollowing: func() {}}
	if err != nil {
		return r, err
	}
	return r, r.adoptAndFollow(options.Policy)
}

// Set enforces a policy that does not come from a control plane, and watches that policy's files.
// It may block as Engine.SetPolicy does. After an error, the previous policy stays in force.
func (r *Policy) Set(p *policy.Policy) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	err := r.adoptAndFollow(p)
	if err == nil {
		r.Engine.SetPolicy(p)
	}
	return err
}

// SetPlan is like Set, for the versions that a control plane sent. It watches no files, so the
// caller must keep the lookup's rows up to date.
func (r *Policy) SetPlan(plan engine.Plan) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	err := r.adopt(plan.Enforced.Policy)
	if err == nil {
		r.Engine.SetPlan(plan)
	}
	return err
}

// Accepts returns why this node could not enforce p, or nil if it could. It does not change the
// policy in force.
func (r *Policy) Accepts(p *policy.Policy) error {
	_, err := r.extractorFor(p)
	return err
}

// Extractor returns the extractor for the enforced policy. It never blocks.
func (r *Policy) Extractor() *httpattrs.Extractor { return r.extractor.Load() }

// Close stops watching files and closes the engine. It blocks until both are done. Call it once.
func (r *Policy) Close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stopFollowing()
	r.following.Wait()
	r.Engine.Close()
}

// extractorFor checks that p suits the node's region, and builds the extractor for p.
func (r *Policy) extractorFor(p *policy.Policy) (*httpattrs.Extractor, error) {
	if err := r.region.CheckPolicy(p); err != nil {
		return nil, err
	}
	return httpattrs.New(p.Sources, r.Extractor(), r.events.Failure(event.KeysUnavailable))
}

// adopt switches to the extractor for p, and stops watching the previous policy's files.
func (r *Policy) adopt(p *policy.Policy) error {
	x, err := r.extractorFor(p)
	if err == nil {
		r.extractor.Store(x)
		r.stopFollowing()
	}
	return err
}

// adoptAndFollow is like adopt, and also starts watching the lookup's file and the key file of p.
func (r *Policy) adoptAndFollow(p *policy.Policy) error {
	if p.NeedsTable() {
		return fmt.Errorf("the lookup has no file, and its table, %s, is a control plane's", p.Lookup.Table)
	}
	if err := r.adopt(p); err != nil {
		return err
	}
	var ctx context.Context
	ctx, r.stopFollowing = context.WithCancel(context.Background())
	if p.Lookup != nil {
		r.following.Go(func() { r.followRows(ctx, p.Lookup) })
	}
	if p.KeyFile() != "" {
		x := r.Extractor()
		r.following.Go(func() { r.followKeys(ctx, p, x) })
	}
	return nil
}

// followKeys replaces x, the extractor for p, whenever the key file changes, so that a key which is
// removed from the file stops working. It blocks until the context ends.
func (r *Policy) followKeys(ctx context.Context, p *policy.Policy, x *httpattrs.Extractor) {
	onError := r.events.Failure(event.KeysUnavailable)
	reload := func(content []byte) error {
		sources, warnings, err := p.SourcesWithKeys(content)
		if err != nil {
			return err
		}
		next, err := httpattrs.New(sources, x, onError)
		if err != nil {
			return err
		}
		// If a later policy has replaced the extractor meanwhile, that extractor stays.
		if r.extractor.CompareAndSwap(x, next) {
			x = next
		}
		for _, warning := range warnings {
			r.events.Warning(event.PolicyWarning)(p.KeyFile() + ": " + warning)
		}
		return nil
	}
	filewatch.SingleFile(p.KeyFile(), yamlfile.ReadFile).Follow(ctx, nil, func(files []filewatch.File, err error) {
		if err == nil {
			err = reload(files[0].Content)
		}
		if err != nil {
			onError(fmt.Errorf("reload %s, whose last good keys stay: %w", p.KeyFile(), err))
		}
	})
}

// followRows reloads the lookup's rows whenever their file changes, and blocks until the context
// ends. It loads the file once at the start, in case the file changed after the policy was read.
func (r *Policy) followRows(ctx context.Context, lookup *policy.Lookup) {
	filewatch.SingleFile(lookup.File(), policy.ReadRows).Follow(ctx, nil, func(files []filewatch.File, err error) {
		if err == nil {
			err = lookup.SetRows(files[0].Content)
		}
		AnnounceRows(r.events, lookup.File(), lookup.Len(), err)
		if err == nil {
			WarnOfRows(r.events, lookup)
		}
	})
}

// WarnOfRows logs each warning about the rows that the lookup has just loaded.
func WarnOfRows(events *event.Sink, lookup *policy.Lookup) {
	for _, warning := range lookup.Warnings() {
		events.Warning(event.PolicyWarning)("the lookup's rows: " + warning)
	}
}

// AnnounceRows logs the result of loading a lookup's file. rows is the number of rows now in use,
// which after an error are the previous rows.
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
