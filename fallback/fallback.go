// Package fallback returns the next best result when a call fails.
//
// [Do] runs a fallback chain. It calls the origin, which is the service that normally answers. If
// that fails, it tries a stale copy, a backup service and a static default, in that order. If no
// step gives a value, it returns an error whose text is fit to show to users.
//
// A [Ladder] is the fallback chain of one dependency: it holds the timeout and the counters that
// all calls share. [Rungs] are the steps of that chain for one call.
package fallback

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"
)

// Source names the step of the fallback chain that a [Result] came from.
type Source string

// These are the sources of a result, from best to worst.
const (
	// Origin means that the service itself gave the result.
	Origin Source = "origin"
	// Stale means that the value is an outdated copy.
	Stale Source = "stale"
	// Backup means that the backup service gave the value.
	Backup Source = "backup"
	// Static means that the value is the static default.
	Static Source = "static"
	// Failed means that no step gave a value.
	Failed Source = "error"
)

// Options configure a [Ladder]. The zero value is usable.
type Options struct {
	// Timeout bounds all steps of one call together. If the context has an earlier deadline, that
	// applies instead. The default is 5 seconds.
	Timeout time.Duration
	// OnDegraded, if not nil, is called for each result that did not come from the origin,
	// including a failure of all steps. It gets the fields of the [Result], and is meant for a log
	// or an audit trail. It runs before [Do] returns, and may be called concurrently.
	OnDegraded func(source Source, age time.Duration, cause error)
}

// A Ladder is the fallback chain of one dependency. It holds what all calls to that dependency
// share: the options, the counts of degraded results, and whether the origin is being skipped. The
// steps themselves are passed to each call of [Do], as [Rungs].
//
// A Ladder is safe for concurrent use, and none of its methods blocks. Create one with [New].
type Ladder struct {
	options Options
	// forced is the time until which Force makes calls skip the origin, or nil.
	forced                        atomic.Pointer[time.Time]
	stale, backup, static, failed atomic.Int64
}

// New returns a fallback chain. It returns an error if [Options.Timeout] is negative. The chain
// starts no goroutine, and need not be closed.
func New(options Options) (*Ladder, error) {
	if options.Timeout < 0 {
		return nil, errors.New("fallback: Timeout cannot be negative")
	}
	options.Timeout = cmp.Or(options.Timeout, 5*time.Second)
	return &Ladder{options: options}, nil
}

// Rungs are the steps of a fallback chain for one call. [Do] tries them in the order of the fields,
// and skips any that is nil.
//
// Each step gets only a part of the remaining time, so that one which hangs leaves time for the
// next. A step must return when its context ends, since Do waits for it.
type Rungs[T any] struct {
	// Origin calls the service that normally gives the value. It gets two thirds of the time if
	// there is a Backup, nine tenths if there is a Stale but no Backup, and otherwise all of it.
	Origin func(context.Context) (T, error)
	// Stale returns an outdated copy of the value and its age, or an error if there is none. It
	// gets half of the remaining time if there is a Backup, and otherwise all of it.
	Stale func(context.Context) (value T, age time.Duration, err error)
	// Backup calls another service for the value. It is skipped if the time is up, or if the
	// origin's error is [Unrepeatable].
	Backup func(context.Context) (T, error)
	// Static returns a default value. It is called even if the time is up.
	Static func() T
}

// A Result is a value, together with the step that it came from.
type Result[T any] struct {
	// Value is what the step returned. It is the zero value if Source is [Failed].
	Value T
	// Source names the step that gave Value.
	Source Source
	// Age is the age of the copy if Source is [Stale], and otherwise zero.
	Age time.Duration
	// Cause is the reason why the origin gave no value. It is nil if Source is [Origin].
	Cause error
}

// Do tries the steps in order, on the calling goroutine, and returns the value of the first that
// succeeds. The error is nil even if that step was a fallback; [Result.Source] tells which it was.
//
// If the origin returns a [Final] error, Do returns that error without the mark. If ctx is
// cancelled before a step succeeds, Do returns ctx.Err(). If no step succeeds for any other reason,
// including a deadline, Do returns an [*Error].
func Do[T any](ctx context.Context, l *Ladder, rungs Rungs[T]) (Result[T], error) {
	within, cancel := context.WithTimeout(ctx, l.options.Timeout)
	defer cancel()
	cause := ErrForced
	if rungs.Origin == nil {
		cause = errNoOrigin
	} else if !l.Forced() {
		value, err := rungs.callOrigin(within)
		if answer, ok := errors.AsType[final](err); ok {
			return Result[T]{Value: value, Source: Origin}, answer.error
		}
		if err == nil {
			return Result[T]{Value: value, Source: Origin}, nil
		}
		cause = err
	}
	result := Result[T]{Source: Failed}
	if !isCancelled(ctx) {
		result = rungs.tryFallbacks(within, cause)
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

// withTimeShare returns a context that ends after the given fraction of the time that ctx has left,
// so that a step which hangs leaves time for the next. ctx must have a deadline.
func withTimeShare(ctx context.Context, part float64) (context.Context, context.CancelFunc) {
	deadline, _ := ctx.Deadline()
	return context.WithTimeout(ctx, time.Duration(part*float64(time.Until(deadline))))
}

func (r *Rungs[T]) callOrigin(ctx context.Context) (T, error) {
	part := 1.0
	if r.Backup != nil {
		part = 2.0 / 3
	} else if r.Stale != nil {
		part = 0.9
	}
	ctx, cancel := withTimeShare(ctx, part)
	defer cancel()
	return r.Origin(ctx)
}

func (r *Rungs[T]) callStale(ctx context.Context) (T, time.Duration, error) {
	if r.Backup != nil {
		var cancel context.CancelFunc
		ctx, cancel = withTimeShare(ctx, 0.5)
		defer cancel()
	}
	return r.Stale(ctx)
}

// tryFallbacks tries the steps after the origin, and returns the first value. cause is the origin's
// error.
func (r *Rungs[T]) tryFallbacks(ctx context.Context, cause error) Result[T] {
	if r.Stale != nil {
		if value, age, err := r.callStale(ctx); err == nil {
			return Result[T]{Value: value, Source: Stale, Age: age}
		}
	}
	_, isUnrepeatable := errors.AsType[unrepeatable](cause)
	if r.Backup != nil && !isUnrepeatable && ctx.Err() == nil {
		if value, err := r.Backup(ctx); err == nil {
			return Result[T]{Value: value, Source: Backup}
		}
	}
	if r.Static != nil && !isCancelled(ctx) {
		return Result[T]{Value: r.Static(), Source: Static}
	}
	return Result[T]{Source: Failed}
}

// Force makes [Do] skip the origin for the given duration, and go straight to the fallbacks with
// [ErrForced] as the cause. It replaces any earlier Force. A duration of zero or less ends the
// skipping.
func (l *Ladder) Force(lasting time.Duration) {
	if lasting > 0 {
		l.forced.Store(new(time.Now().Add(lasting)))
	} else {
		l.forced.Store(nil)
	}
}

// Forced reports whether the origin is being skipped because of [Ladder.Force].
func (l *Ladder) Forced() bool {
	until := l.forced.Load()
	return until != nil && time.Until(*until) > 0
}

// Counts is the number of results from each source other than the origin. Calls that were cancelled
// without a value are not counted.
type Counts struct{ Stale, Backup, Static, Failed int64 }

// Counts returns the totals since the chain was created.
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
