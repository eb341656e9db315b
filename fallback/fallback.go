// Package fallback answers with the next best thing when a call fails: a stale
// copy, a backup service, a static default, or at last an error fit for users.
package fallback

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"
)

// Source says where a result came from.
type Source string

// The sources, from best to worst.
const (
	Origin Source = "origin"
	Stale  Source = "stale"
	Backup Source = "backup"
	Static Source = "static"
	Failed Source = "error"
)

// Options configure a [Ladder]. The zero value is usable.
type Options struct {
	// Timeout is for all rungs together, 5 seconds by default. The context's deadline holds if it is nearer.
	Timeout time.Duration
	// OnDegraded hears of each result that is not the origin's, for a log or an audit trail.
	OnDegraded func(source Source, age time.Duration, cause error)
}

// Ladder holds what the calls to one dependency share. It is safe for concurrent use.
type Ladder struct {
	options Options
	// forced is when a Force ends, or nil.
	forced                        atomic.Pointer[time.Time]
	stale, backup, static, failed atomic.Int64
}

// New returns a ladder, which starts no goroutine.
func New(options Options) (*Ladder, error) {
	if options.Timeout < 0 {
		return nil, errors.New("fallback: Timeout cannot be negative")
	}
	options.Timeout = cmp.Or(options.Timeout, 5*time.Second)
	return &Ladder{options: options}, nil
}

// Rungs are the ways to answer one call, tried in this order. Any may be nil.
// Each must return when its context ends.
type Rungs[T any] struct {
	// Origin has two thirds of the time if there is a Backup, and else nine tenths if there is a Stale.
	Origin func(context.Context) (T, error)
	// Stale has half of the time that is left if there is a Backup.
	Stale  func(context.Context) (value T, age time.Duration, err error)
	Backup func(context.Context) (T, error)
	// Static is given even when the time is up.
	Static func() T
}

// Result is an answer, and how good it is.
type Result[T any] struct {
	Value  T
	Source Source
	// Age is that of a stale copy.
	Age time.Duration
	// Cause is why the origin did not answer, or nil if it did.
	Cause error
}

// Do goes down the ladder until a rung answers. Its error is an [*Error] if none
// does, the origin's own if that is [Final], or the context's if that is cancelled.
func Do[T any](ctx context.Context, l *Ladder, rungs Rungs[T]) (Result[T], error) {
	within, cancel := context.WithTimeout(ctx, l.options.Timeout)
	defer cancel()
	cause := ErrForced
	if rungs.Origin == nil {
		cause = errNoOrigin
	} else if !l.Forced() {
		value, err := rungs.askOrigin(within)
		if answer, ok := errors.AsType[final](err); ok {
			return Result[T]{Value: value, Source: Origin}, answer.error
		} else if err == nil {
			return Result[T]{Value: value, Source: Origin}, nil
		}
		cause = err
	}
	result := Result[T]{Source: Failed}
	if !isCancelled(ctx) {
		result = rungs.descend(within, cause)
	}
	result.Cause = cause
	if result.Source == Failed && isCancelled(ctx) {
		return result, ctx.Err()
	}
	l.count(result.Source)
	if l.options.OnDegraded != nil {
		l.options.OnDegraded(result.Source, result.Age, cause)
	}
	if result.Source == Failed {
		return result, &Error{cause}
	}
	return result, nil
}

func isCancelled(ctx context.Context) bool { return errors.Is(ctx.Err(), context.Canceled) }

// share gives a part of the time that is left, so that a hanging rung leaves some to the next.
func share(ctx context.Context, part float64) (context.Context, context.CancelFunc) {
	deadline, _ := ctx.Deadline()
	return context.WithTimeout(ctx, time.Duration(part*float64(time.Until(deadline))))
}

func (r *Rungs[T]) askOrigin(ctx context.Context) (T, error) {
	part := 1.0
	if r.Backup != nil {
		part = 2.0 / 3
	} else if r.Stale != nil {
		part = 0.9
	}
	ctx, cancel := share(ctx, part)
	defer cancel()
	return r.Origin(ctx)
}

func (r *Rungs[T]) askStale(ctx context.Context) (T, time.Duration, error) {
	if r.Backup != nil {
		var cancel context.CancelFunc
		ctx, cancel = share(ctx, 0.5)
		defer cancel()
	}
	return r.Stale(ctx)
}

func (r *Rungs[T]) descend(ctx context.Context, cause error) Result[T] {
	if r.Stale != nil {
		if value, age, err := r.askStale(ctx); err == nil {
			return Result[T]{Value: value, Source: Stale, Age: age}
		}
	}
	if _, once := errors.AsType[unrepeatable](cause); r.Backup != nil && !once && ctx.Err() == nil {
		if value, err := r.Backup(ctx); err == nil {
			return Result[T]{Value: value, Source: Backup}
		}
	}
	if r.Static != nil && !isCancelled(ctx) {
		return Result[T]{Value: r.Static(), Source: Static}
	}
	return Result[T]{Source: Failed}
}

// Force keeps calls from the origin for a time. A time of zero ends that.
func (l *Ladder) Force(lasting time.Duration) {
	if lasting > 0 {
		l.forced.Store(new(time.Now().Add(lasting)))
	} else {
		l.forced.Store(nil)
	}
}

// Forced reports whether the origin is being passed over.
func (l *Ladder) Forced() bool {
	until := l.forced.Load()
	return until != nil && time.Until(*until) > 0
}

// Counts are of a ladder's degraded results.
type Counts struct{ Stale, Backup, Static, Failed int64 }

// Counts gives the totals so far.
func (l *Ladder) Counts() Counts {
	return Counts{l.stale.Load(), l.backup.Load(), l.static.Load(), l.failed.Load()}
}

func (l *Ladder) count(source Source) {
	switch source {
	case Stale:
		l.stale.Add(1)
	case Backup:
		l.backup.Add(1)
	case Static:
		l.static.Add(1)
	default:
		l.failed.Add(1)
	}
}
