package control

import (
	"cmp"
	"context"
	"time"

	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/control/denials"
	"github.com/weirhq/weir/internal/control/impact"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/traffic"
	"github.com/weirhq/weir/internal/control/usage"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
)

// This file has the Plane's methods for what nodes have reported: traffic, usage and denials.

// DefaultWindow is how much time Evidence compares by default, both before and after a version was
// enforced.
const DefaultWindow = time.Hour

// Traffic returns the fleet's traffic over the last span of time, which must be at least a minute.
func (p *Plane) Traffic(ctx context.Context, span time.Duration) (Traffic, error) {
	longest := max(p.options.History, time.Hour)
	if span < time.Minute || span > longest {
		const format = "the span must be from a minute to %s"
		return Traffic{}, refusal.Invalid.New(format, policy.SpanWords(longest)).With(refusal.BeyondHistory)
	}
	return query(ctx, p, func(tx *state.Tx) (Traffic, error) { return traffic.Summarize(tx, span), nil })
}

// Evidence reports how a version changed the traffic: after against before, and canary against the
// rest. The number 0 means the version in canary, or else the enforced version. A window of 0 means
// DefaultWindow.
func (p *Plane) Evidence(ctx context.Context, number int64, window time.Duration) (impact.Report, error) {
	window = cmp.Or(window, DefaultWindow)
	if window < time.Minute {
		return impact.Report{}, refusal.Invalid.New("the window must be at least a minute")
	}
	return query(ctx, p, func(tx *state.Tx) (impact.Report, error) {
		return traffic.Evidence(tx, p.versions(tx), number, window)
	})
}

// Usage returns what the calls to language models have used, as far as nodes have reported.
func (p *Plane) Usage(ctx context.Context, q UsageQuery) (UsageReport, error) {
	report, err := usage.NewReport(q, p.now())
	if err == nil {
		err = p.read(ctx, func(tx *state.Tx) error { return report.Fill(tx, q) })
	}
	return report, err
}

// Denials returns the latest recorded denials that match a query.
func (p *Plane) Denials(ctx context.Context, q DenialQuery) (DenialPage, error) {
	if err := q.Normalize(); err != nil {
		return DenialPage{}, err
	}
	return query(ctx, p, func(tx *state.Tx) (DenialPage, error) { return p.denials(tx).Search(q), nil })
}

// Explain returns what is known of a denial. For a denial that has only just happened, it blocks
// for up to a few seconds until the record arrives. If there is no record, it goes by the ID alone.
func (p *Plane) Explain(ctx context.Context, id decision.ID) (x Explained, err error) {
	askedAt := time.Now()
	for {
		var found bool
		err = p.read(ctx, func(tx *state.Tx) (err error) {
			x, found, err = p.denials(tx).Explain(id, askedAt, p.options.History)
			return err
		})
		if err != nil || found {
			return x, err
		}
		if err := sleep.For(ctx, pollEvery); err != nil {
			return x, err
		}
	}
}

// Confirm is like Explain, but also checks whether the attributes that an operator has guessed
// produce the denial's counter key.
func (p *Plane) Confirm(ctx context.Context, id decision.ID, guess Guess) (Explained, error) {
	if len(guess.Attributes) == 0 {
		return Explained{}, refusal.Invalid.New("name the attributes that the limit counts by")
	}
	x, err := p.Explain(ctx, id)
	if err == nil {
		err = p.read(ctx, func(tx *state.Tx) error { return p.denials(tx).Confirm(&x, guess) })
	}
	return x, err
}

// Confirmed is like Explain, but if attributes are given, it refuses unless they produce the
// denial's counter key.
func (p *Plane) Confirmed(ctx context.Context, id decision.ID, attributes map[string]string) (Explained, error) {
	if len(attributes) == 0 {
		return p.Explain(ctx, id)
	}
	x, err := p.Confirm(ctx, id, Guess{Attributes: attributes})
	if err == nil && !x.Confirmation.Matches {
		err = refusal.Conflict.New("that denial was not for %.200s", x.Confirmation.Key)
	}
	return x, err
}

// MarkDenial marks a denial as wrong, or removes its mark, and returns the denial. Marks count in
// reports, and change no counter and no limit. A denial that is marked twice counts once.
func (p *Plane) MarkDenial(ctx context.Context, actor Actor, id decision.ID, request MarkRequest) (Explained, error) {
	if err := refusal.CheckReason(request.Reason); err != nil {
		return Explained{}, err
	}
	x, err := p.Confirmed(ctx, id, request.Attributes)
	if err != nil {
		return x, err
	}
	added, err := update(ctx, p, actor, func(tx *state.Tx) (bool, error) {
		return denials.SetMark(tx, &x, request), nil
	})
	if err == nil && added {
		p.marked.Add(1)
	}
	return x, err
}

// Marked returns how many denials have been marked as wrong through this Plane. It does no I/O.
func (p *Plane) Marked() int64 { return p.marked.Load() }
