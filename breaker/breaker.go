// Package breaker is a circuit breaker. It stops calls to a dependency that is failing or slow,
// which gives the dependency time to recover and spares callers the wait.
//
// A [Breaker] starts closed, and lets every call through. When too many recent calls have failed or
// been slow, it opens and refuses all calls. After a pause it becomes half-open, and lets a few
// trial calls through, which are called probes. It closes if they all succeed, and opens again if
// one fails.
//
// Most callers need only [New] and [Breaker.Do]. Use [Breaker.Allow] and [Pass.Report] to decide
// for yourself which results count as failures.
package breaker

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"
)

// State is the state of a [Breaker], which decides which calls it lets through.
type State uint8

// These are the states of a breaker.
const (
	// Closed lets every call through.
	Closed State = iota
	// Open refuses every call.
	Open
	// HalfOpen lets only a limited number of probes through.
	HalfOpen
)

// String returns "closed", "open" or "half_open".
func (s State) String() string { return [...]string{"closed", "open", "half_open"}[min(s, HalfOpen)] }

// Result is what a call showed about the health of the dependency.
type Result uint8

// These are the results of a call.
const (
	// Neutral means that the call showed nothing, as when its caller gave up. It is not counted.
	Neutral Result = iota
	// Success means that the dependency handled the call. The call may still count as slow.
	Success
	// Failure means that the dependency failed.
	Failure
)

// ErrOpen is returned by [Breaker.Do] when the breaker refuses a call.
var ErrOpen = errors.New("the circuit breaker is open")

// phase packs a State, a flag for whether it is forced, and above those a generation number that
// rises with each change. A result from a call that began in another phase is ignored.
type phase uint64

const (
	stateBits      phase = 3
	forced         phase = 4
	generationStep phase = 8
)

func (p phase) state() State { return State(p & stateBits) }

// A Breaker is a circuit breaker for one dependency. Create one with [New].
//
// A Breaker is safe for concurrent use. It keeps no goroutine running, and need not be closed. None
// of its methods waits for anything but a short internal lock, except that [Breaker.Do] waits for
// its call.
type Breaker struct {
	options Options
	began   time.Time
	phase   atomic.Uint64
	// watches is a pool of idle timers for marking calls as slow.
	watches chan *slowWatch

	mu sync.Mutex
	// until is the deadline of the current state, as a time since began: when an open or forced
	// state ends, or when unreported probes are replaced.
	until time.Duration
	// probing counts the probes in flight, and succeeded those that have succeeded.
	probing, succeeded int
	window             window
}

// A Pass is the permission for one call, from [Breaker.Allow] or [Breaker.Extra]. When the call
// ends, call [Pass.Report] or [Pass.ReportTook] exactly once. The methods of the zero Pass do
// nothing.
type Pass struct {
	breaker *Breaker
	phase   phase
	start   time.Duration
	// isCounted is true if MarkSlow has already counted the call in the breaker's window.
	isCounted bool
	// isExtra is true if the Pass came from Extra, so that its call does not count against
	// Options.Probes.
	isExtra bool
}

// New returns a breaker in the [Closed] state. It returns an error if a ratio is outside 0 to 1, a
// count or duration is negative, or only one of SlowRatio and SlowAfter is set.
func New(options Options) (*Breaker, error) {
	if err := options.validateAndFill(); err != nil {
		return nil, err
	}
	b := &Breaker{options: options, began: time.Now(), window: newWindow(options.Window)}
	if options.SlowRatio > 0 {
		b.watches = make(chan *slowWatch, keptWatches)
	}
	return b, nil
}

// now returns the time since the breaker was created, which is its clock.
func (b *Breaker) now() time.Duration { return time.Since(b.began) }

func (b *Breaker) current() phase { return phase(b.phase.Load()) }

// State returns the current state, without taking a lock. The passing of time alone does not change
// the state: a breaker whose OpenFor has passed reports [Open] until the next call is attempted.
func (b *Breaker) State() State { return b.current().state() }

// Do runs call with ctx and returns its error. If the breaker refuses the call, Do returns
// [ErrOpen] at once.
//
// A nil error counts as a [Success]. A non-nil error counts as a [Failure], unless ctx has been
// cancelled, in which case it is [Neutral]. An exceeded deadline is a failure, and so is a panic,
// which Do does not recover. A call counts as slow as soon as [Options.SlowAfter] has passed, even
// if it is still running. To classify errors differently, use [Breaker.Allow].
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

// Allow reports whether a call may be made now. If it may, the caller must report the call's result
// on the returned [Pass]. If it may not, the Pass is the zero value.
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
	state := p.state()
	switch {
	case p&forced != 0 && now < b.until:
		return Pass{}, state == Closed
	case state == Closed:
		if p&forced != 0 {
			b.enter(Closed, 0)
		}
		return Pass{breaker: b, phase: b.current(), start: now}, true
	case state == HalfOpen && b.probing+b.succeeded < b.options.Probes:
		// There is room for another probe.
	case now < b.until:
		return Pass{}, false
	case state == Open:
		b.enter(HalfOpen, 0)
	default:
		// The probes have not reported in time. Replace them, and ignore their late results.
		b.probing = 0
		b.phase.Add(uint64(generationStep))
	}
	b.probing++
	b.until = now + b.options.ProbeTimeout
	return Pass{breaker: b, phase: b.current(), start: now}, true
}

// Extra returns a [Pass] for a call that the caller makes whether or not [Breaker.Allow] would
// permit it. While the breaker is half-open, the call takes none of the places for probes, but its
// result counts as that of a probe. While the breaker is closed, it counts like any other call.
// While the breaker is open or forced, Extra returns the zero Pass.
func (b *Breaker) Extra() Pass {
	p := b.current()
	if p.state() == Open || p&forced != 0 {
		return Pass{}
	}
	return Pass{breaker: b, phase: p, start: b.now(), isExtra: true}
}

// Report records the call's result, which may open or close the breaker. The call's latency is the
// time since the Pass was issued. The result is ignored if the breaker has changed state meanwhile.
func (p Pass) Report(result Result) {
	if b := p.breaker; b != nil {
		now := b.now()
		b.report(p, result, now, now-p.start)
	}
}

// ReportTook is like [Pass.Report], but with the latency given by the caller. Use it when part of
// the elapsed time was not spent waiting for the dependency.
func (p Pass) ReportTook(result Result, took time.Duration) {
	if b := p.breaker; b != nil {
		b.report(p, result, b.now(), took)
	}
}

// MarkSlow counts a call that is still running as slow, so that a dependency which hangs can open
// the breaker before its calls end. Call it once [Options.SlowAfter] has passed. Report the call's
// result on the returned Pass, so that the call is not counted twice. MarkSlow does nothing if
// [Options.SlowRatio] is zero.
func (p Pass) MarkSlow() Pass {
	if b := p.breaker; b != nil && b.options.SlowRatio > 0 && !p.isCounted {
		b.report(p, Success, b.now(), b.options.SlowAfter)
		p.isCounted = true
	}
	return p
}

// report counts a call's result, and changes the state if the result calls for that.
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
		// The call began before the last change of state, so its result is outdated.
	case p.phase.state() == HalfOpen:
		if !p.isExtra {
			b.probing--
		}
		b.recordProbe(result, slow)
	case result != Neutral && b.options.trips(b.window.add(now, call)):
		b.open()
	}
}

// recordProbe opens the breaker after a failed or slow probe, and closes it after enough good ones.
// The caller must hold b.mu.
func (b *Breaker) recordProbe(result Result, slow bool) {
	switch {
	case result == Neutral:
	case result == Failure || slow:
		b.open()
	default:
		b.succeeded++
		if b.succeeded >= b.options.Probes {
			b.enter(Closed, 0)
		}
	}
}

// Trip opens the breaker now, regardless of its rules. It is for a caller that has other evidence
// that the dependency is down. Trip does nothing if the breaker is already open, or is being held
// by [Breaker.Force].
func (b *Breaker) Trip() {
	b.mu.Lock()
	defer b.mu.Unlock()
	p := b.current()
	if p.state() != Open && (p&forced == 0 || b.now() >= b.until) {
		b.open()
	}
}

// Force holds the breaker in a state for the given duration, regardless of the results of calls.
// [Closed] holds it closed, and any other state holds it open. When the hold ends, an open breaker
// lets probes through, and a closed one starts to count results again.
//
// A duration of zero or less ends any current hold, and state is then ignored.
func (b *Breaker) Force(state State, lasting time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if lasting > 0 {
		b.enter(min(state, Open), forced)
	}
	if b.current()&forced != 0 {
		b.until = b.now() + min(lasting, maxDuration)
	}
}

// RetryAfter returns how long it is until an open breaker lets a probe through. It returns zero if
// that time has come, or if the breaker is not open.
func (b *Breaker) RetryAfter() time.Duration {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.State() != Open {
		return 0
	}
	return max(b.until-b.now(), 0)
}

// open opens the breaker for OpenFor. The caller must hold b.mu.
func (b *Breaker) open() {
	b.until = b.now() + b.options.OpenFor
	b.enter(Open, 0)
}

// enter starts a new phase in the given state, with all counts at zero. The caller must hold b.mu.
func (b *Breaker) enter(state State, flags phase) {
	old := b.current()
	b.probing = 0
	b.succeeded = 0
	b.window = newWindow(b.options.Window)
	// OnChange runs before the state is published, so that whoever sees the new state also sees the
	// callback's effects.
	if b.options.OnChange != nil && state != old.state() {
		b.options.OnChange(state)
	}
	b.phase.Store(uint64((old&^(stateBits|forced) + generationStep) | flags | phase(state)))
}
