package follow

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/limit/decision"
)

// reportLoop sends reports until ctx ends: at regular intervals, and whenever it is woken.
func (f *Follower) reportLoop(ctx context.Context) {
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

// reportReason tells why a report is sent: as a routine, for Flush, or because the node is
// stopping.
type reportReason int

const (
	routine reportReason = iota
	flushing
	leaving
)

// report sends one report, after waiting for any report in flight. What fails to be delivered stays
// queued for the next report.
func (f *Follower) report(ctx context.Context, why reportReason) error {
	select {
	case f.reporting <- struct{}{}:
		defer func() { <-f.reporting }()
	case <-ctx.Done():
		return ctx.Err()
	}
	f.ledger.makeBatches(why == leaving)
	r := fleet.Report{
		Instance: f.instance,
		Status:   f.Status(),
		Leaving:  why == leaving,
		Events:   f.spool.next(),
		Usage:    f.ledger.next(),
	}
	r.Slice = f.Activity.Next(f.policy.Engine.Burn(), why != routine)
	r.Detail = f.detail()
	r.Sent = time.Now()
	// The counts from a candidate's time in shadow are still reported while it is in canary.
	if r.Status.Candidate != 0 {
		r.Shadow = f.policy.Engine.Comparison()
	}
	err := f.Control.Report(ctx, r)
	if err != nil {
		return err
	}
	moreEvents := f.spool.delivered(f.Name, r.Events)
	moreUsage := f.ledger.delivered(r.Usage)
	moreSlices := f.Activity.Delivered(r.Slice)
	if moreEvents || moreUsage || moreSlices {
		wake(f.reportNow)
	}
	return nil
}

func (f *Follower) detail() *fleet.Detail {
	const listedKeys = 50
	d := &fleet.Detail{Status: f.policy.Engine.Status(), SaveError: f.Saves.Problem()}
	d.Keys = decision.HeaviestKeys(d.Keys, listedKeys)
	if f.Describe != nil {
		f.Describe(d)
	}
	return d
}

// AddUsage counts one call to a model, for a later report. With a data dir, it appends to a file
// before it returns, and syncs the file in the background.
func (f *Follower) AddUsage(u fleet.Usage) { f.ledger.add(u) }

// Flush sends a report now, and blocks until that succeeds or fails. After a failure the data goes
// in a later report.
func (f *Follower) Flush(ctx context.Context) { _ = f.report(ctx, flushing) }
