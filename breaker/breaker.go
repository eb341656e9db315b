// Package breaker stops calls to a dependency that is failing or slow, and lets
// a few through to learn when it is back.
package breaker

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"
)

// State says which calls pass.
type State uint8

// Closed passes all, Open none, and HalfOpen only probes.
const (
	Closed State = iota
	Open
	HalfOpen
)

// String is closed, open or half_open.
func (s State) String() string { return [...]string{"closed", "open", "half_open"}[min(s, HalfOpen)] }

// Result is what a call showed about the dependency.
type Result uint8

// Neutral showed nothing, as when its caller gave up.
const (
	Neutral Result = iota
	Success
	Failure
)

// ErrOpen is [Breaker.Do]'s answer for a call that it did not make.
var ErrOpen = errors.New("the circuit breaker is open")

// phase packs a state, whether it is forced, and above those a count of changes,
// so that a late result is not taken for news.
type phase uint64

const (
	stateBits phase = 3
	forced    phase = 4
	era       phase = 8
)

func (p phase) state() State { return State(p & stateBits) }

// Breaker is safe for concurrent use, and keeps no goroutine running.
type Breaker struct {
	options Options
	began   time.Time
	phase   atomic.Uint64
	// watches has the slowWatches that are not in use.
	watches chan *slowWatch

	mu sync.Mutex
	// until is when the state's time is up: that of being open or forced, or of the probes.
	until             time.Duration
	probing, answered int
	window            window
}

// Pass is the leave for one call. Report on it once. The zero Pass takes a report, and does nothing.
type Pass struct {
	breaker *Breaker
	phase   phase
	start   time.Duration
	// isCounted says that the call has already been counted, as a slow one.
	isCounted bool
	// isExtra says that the call holds no probe's place.
	isExtra bool
}

// New returns a closed breaker.
func New(options Options) (*Breaker, error) {
	if err := options.complete(); err != nil {
		return nil, err
	}
	b := &Breaker{options: options, began: time.Now(), window: newWindow(options.Window)}
	if options.SlowRatio > 0 {
		b.watches = make(chan *slowWatch, keptWatches)
	}
	return b, nil
}

func (b *Breaker) now() time.Duration { return time.Since(b.began) }

func (b *Breaker) current() phase { return phase(b.phase.Load()) }

// State takes no lock. Time moves a breaker on only at its next call.
func (b *Breaker) State() State { return b.current().state() }

// Do makes the call unless the breaker is open. An error or a panic is a failure,
// unless the context was cancelled. A call counts as slow as soon as it is. To judge errors otherwise, use [Breaker.Allow].
func (b *Breaker) Do(ctx context.Context, call func(context.Context) error) error {
	pass, ok := b.Allow()
	if !ok {
		return ErrOpen
	}
	result := Failure
	defer func() { pass.Report(result) }()
	if b.options.SlowRatio > 0 {
		w := b.watchForSlow(pass)
		defer func() { pass = b.endWatch(w) }()
	}
	err := call(ctx)
	if err == nil {
		result = Success
	} else if errors.Is(ctx.Err(), context.Canceled) {
		result = Neutral
	}
	return err
}

// Allow reports whether a call may go out.
func (b *Breaker) Allow() (Pass, bool) {
	if p := b.current(); p&(stateBits|forced) == 0 {
		if b.options.SlowRatio == 0 {
			return Pass{breaker: b, phase: p}, true
		}
		return Pass{breaker: b, phase: p, start: b.now()}, true
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	now := b.now()
	p := b.current()
	switch state := p.state(); {
	case p&forced != 0 && now < b.until:
		return Pass{}, state == Closed
	case state == Closed:
		if p&forced != 0 {
			b.enter(Closed, 0)
		}
		return Pass{breaker: b, phase: b.current(), start: now}, true
	case state == HalfOpen && b.probing+b.answered < b.options.Probes:
	case now < b.until:
		return Pass{}, false
	case state == Open:
		b.enter(HalfOpen, 0)
	default: // the probes are lost
		b.probing = 0
		b.phase.Add(uint64(era))
	}
	b.probing = b.probing + 1
	b.until = now + b.options.ProbeTimeout
	return Pass{breaker: b, phase: b.current(), start: now}, true
}

// Extra returns a Pass for a call that the caller makes beside the probes. It holds no probe's place,
// and its result counts as a probe's does. While the breaker is open or forced, it counts for nothing.
func (b *Breaker) Extra() Pass {
	p := b.current()
	if p.state() == Open || p&forced != 0 {
		return Pass{}
	}
	return Pass{breaker: b, phase: p, start: b.now(), isExtra: true}
}

// Report gives the call's result. The call took the time since [Breaker.Allow].
func (p Pass) Report(result Result) {
	if b := p.breaker; b != nil {
		now := b.now()
		b.report(p, result, now, now-p.start)
	}
}

// ReportTook is [Pass.Report] for a call whose time was not all the dependency's.
func (p Pass) ReportTook(result Result, took time.Duration) {
	if b := p.breaker; b != nil {
		b.report(p, result, b.now(), took)
	}
}

// MarkSlow counts a call that is still running as slow, so that a dependency which hangs opens the
// breaker before its calls end. Call it when SlowAfter has passed, and report on the Pass that it returns.
func (p Pass) MarkSlow() Pass {
	if b := p.breaker; b != nil && b.options.SlowRatio > 0 && !p.isCounted {
		b.report(p, Success, b.now(), b.options.SlowAfter)
		p.isCounted = true
	}
	return p
}

func (b *Breaker) report(p Pass, result Result, now, took time.Duration) {
	slow := b.options.SlowRatio > 0 && took >= b.options.SlowAfter
	call := counts{calls: 1, failures: oneIf(result == Failure), slow: oneIf(slow)}
	if p.isCounted {
		call.calls = 0
		call.slow = 0
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case p.phase != b.current():
	case p.phase.state() == HalfOpen:
		if !p.isExtra {
			b.probing--
		}
		b.probed(result, slow)
	case result != Neutral && b.options.trips(b.window.add(now, call)):
		b.open()
	}
}

func (b *Breaker) probed(result Result, slow bool) {
	switch {
	case result == Neutral:
	case result == Failure || slow:
		b.open()
	default:
		b.answered++
		if b.answered >= b.options.Probes {
			b.enter(Closed, 0)
		}
	}
}

// Trip opens the breaker, for a caller that knows better than its rules. It leaves a forced one alone.
func (b *Breaker) Trip() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if p := b.current(); p.state() != Open && (p&forced == 0 || b.now() >= b.until) {
		b.open()
	}
}

// Force holds the breaker open, or with Closed closed, for a time, whatever calls
// show. An open one then sends probes. A time of zero ends any such hold.
func (b *Breaker) Force(state State, lasting time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if lasting > 0 {
		b.enter(min(state, Open), forced)
	}
	if b.current()&forced != 0 {
		b.until = b.now() + min(lasting, longest)
	}
}

// RetryAfter is how long it is until an open breaker sends a probe, and zero in other states.
func (b *Breaker) RetryAfter() time.Duration {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.State() != Open {
		return 0
	}
	return max(b.until-b.now(), 0)
}

func (b *Breaker) open() {
	b.until = b.now() + b.options.OpenFor
	b.enter(Open, 0)
}

func (b *Breaker) enter(state State, flags phase) {
	old := b.current()
	b.probing, b.answered, b.window = 0, 0, newWindow(b.options.Window)
	// Whoever sees the new state must also see what OnChange made of it.
	if b.options.OnChange != nil && state != old.state() {
		b.options.OnChange(state)
	}
	b.phase.Store(uint64((old&^(stateBits|forced) + era) | flags | phase(state)))
}
