package follow

import (
	"context"
	"log/slog"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/engine"
)

// upkeepEvery is also the pace of reports while a shadow's counts grow, or events wait.
const upkeepEvery = time.Second

// Status is what the node runs.
func (f *Follower) Status() fleet.Status {
	last := f.status.Load()
	s := last.Status
	age := time.Since(last.heard)
	s.Age, s.Stale, s.Uptime, s.Version = age.Milliseconds(), age > f.StaleAfter, time.Since(
		f.began,
	).Milliseconds(), f.versionInForce()
	return s
}

type snapshot struct {
	fleet.Status
	heard time.Time
}

func (f *Follower) unlock() {
	defer f.mu.Unlock()
	s := fleet.Status{
		Name: f.Name, Region: f.Region, Epoch: f.cursor.Epoch, Revision: f.cursor.Revision, Refusal: f.refusal,
		StaleAfter: f.StaleAfter.Milliseconds(), HasFile: f.HasFile, Gateway: f.gateway,
	}
	if r := f.kept.Release.Rollout; r != nil && !f.HasFile {
		s.Candidate = r.Version
		s.Stage = r.Stage
		s.Percent = r.Percent
	}
	if last := f.status.Swap(&snapshot{s, f.heard}); last == nil || last.Status != s {
		wake(f.reportNow)
	}
}

// keepUp does what depends on the time, and never calls the control plane.
func (f *Follower) keepUp(ctx context.Context) {
	for {
		f.resetCounters(ctx)
		f.outbox.retry()
		select {
		case <-ctx.Done():
			return
		case <-f.planned:
		case <-time.After(f.upkeep()):
		}
	}
}

func (f *Follower) upkeep() (next time.Duration) {
	f.mu.Lock()
	defer f.unlock()
	f.retrySave()
	next = upkeepEvery
	if at := scheduledAt(f.kept.Release); !at.IsZero() && time.Until(at) > 0 {
		next = min(next, time.Until(at))
	} else if !at.IsZero() {
		f.adopt()
	}
	f.uses.emit(f.Events, f.policy.Engine.Plan(), false)
	if age := time.Since(f.heard); f.stale != (age > f.StaleAfter) {
		f.stale = !f.stale
		if f.stale {
			f.Events.Emit(
				slog.LevelError,
				event.PolicyStale,
				slog.Int64("version", f.versionInForce()),
				slog.Duration("age", age.Round(time.Second)),
			)
		} else {
			f.Events.Emit(slog.LevelInfo, event.PolicyFresh, slog.Int64("version", f.versionInForce()))
		}
	}
	return next
}

func (f *Follower) keepReporting(ctx context.Context) {
	for {
		pause := fleet.ReportEvery
		call, cancel := context.WithTimeout(ctx, Timeout)
		err := f.report(call, routine)
		cancel()
		if err != nil || f.policy.Engine.Plan().Run != "" {
			pause = upkeepEvery
		}
		select {
		case <-ctx.Done():
			return
		case <-f.reportNow:
		case <-time.After(pause):
		}
	}
}

// occasion is why a report is made.
type occasion int

const (
	routine occasion = iota
	flushing
	leaving
)

func (f *Follower) report(ctx context.Context, why occasion) error {
	select {
	case f.reporting <- struct{}{}:
		defer func() { <-f.reporting }()
	case <-ctx.Done():
		return ctx.Err()
	}
	f.ledger.seal(why == leaving)
	r := fleet.Report{
		Instance: f.instance,
		Status:   f.Status(),
		Leaving:  why == leaving,
		Events:   f.spool.next(),
		Usage:    f.ledger.next(),
	}
	r.Slice, r.Detail, r.Sent = f.Activity.Next(f.policy.Engine.Burn(), why != routine), f.detail(), time.Now()
	// The counts of a shadow still matter while its version is in canary.
	if r.Status.Candidate != 0 {
		r.Shadow = f.policy.Engine.Comparison()
	}
	err := f.Control.Report(ctx, r)
	if err != nil {
		return err
	}
	if moreEvents, moreUsage, moreSlices := f.spool.delivered(
		f.Name,
		r.Events,
	), f.ledger.delivered(
		r.Usage,
	), f.Activity.Delivered(
		r.Slice,
	); moreEvents || moreUsage ||
		moreSlices {
		wake(f.reportNow)
	}
	return nil
}

func (f *Follower) detail() *fleet.Detail {
	const listedKeys = 50
	d := &fleet.Detail{Status: f.policy.Engine.Status(), SaveError: f.Saves.Problem()}
	d.Keys = engine.Heaviest(d.Keys, listedKeys)
	if f.Describe != nil {
		f.Describe(d)
	}
	return d
}

// AddUsage counts a call to a model, for the next report.
func (f *Follower) AddUsage(u fleet.Usage) { f.ledger.add(u) }

// Flush makes a report now. What fails is sent later.
func (f *Follower) Flush(ctx context.Context) { _ = f.report(ctx, flushing) }
