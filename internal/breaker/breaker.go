// Package breaker stops calls to a dependency that is failing, and lets a few
// through to learn when it is back.
package breaker

import (
	"sync"
	"sync/atomic"
	"time"
)

// State says which calls pass.
type State int32

// Closed passes all, Open none, and HalfOpen only probes.
const (
	Closed State = iota
	Open
	HalfOpen
)

// Result is what a call showed about the dependency.
type Result uint8

// Neutral showed nothing, as when its caller gave up.
const (
	Neutral Result = iota
	Success
	Failure
)

// Options configure a Breaker. All but OnChange are required.
type Options struct {
	// It opens when at least ErrorRatio of at least MinCalls within Window failed.
	ErrorRatio float64
	MinCalls   int
	Window     time.Duration
	// After OpenFor it lets Probes calls through, and closes if all succeed.
	OpenFor time.Duration
	Probes  int
	// ProbeTimeout is when probes that have not reported are replaced.
	ProbeTimeout time.Duration
	// OnChange hears of each new state, in order. It must not call the breaker.
	OnChange func(State)
}

// Breaker is safe for concurrent use, and starts no goroutine.
type Breaker struct {
	options Options
	state   atomic.Int32

	mu sync.Mutex
	// era counts changes of state, so that a late result is not taken for news.
	era               uint64
	since             time.Time
	probing, answered int
	window            window
}

// Pass is the leave for one call. Report on it once.
type Pass struct {
	breaker *Breaker
	era     uint64
}

// New returns a closed breaker.
func New(options Options) *Breaker {
	return &Breaker{options: options, window: newWindow(options.Window)}
}

// State takes no lock. An open breaker turns half-open only in Allow.
func (b *Breaker) State() State { return State(b.state.Load()) }

// Allow reports whether a call may go out.
func (b *Breaker) Allow() (Pass, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch state := b.State(); {
	case state == Closed:
		return Pass{b, b.era}, true
	case state == Open && time.Since(b.since) < b.options.OpenFor:
		return Pass{}, false
	case state == Open:
		b.enter(HalfOpen)
	case b.probing+b.answered < b.options.Probes:
	case time.Since(b.since) < b.options.ProbeTimeout:
		return Pass{}, false
	default:
		b.era, b.probing = b.era+1, 0
	}
	b.probing, b.since = b.probing+1, time.Now()
	return Pass{b, b.era}, true
}

// Report gives the call's result. On the zero Pass it does nothing.
func (p Pass) Report(result Result) {
	b := p.breaker
	if b == nil {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case p.era != b.era:
	case b.State() == HalfOpen:
		b.probed(result)
	case result != Neutral:
		calls, failures := b.window.add(result == Failure)
		if result == Failure && calls >= b.options.MinCalls && float64(failures) >= b.options.ErrorRatio*float64(calls) {
			b.enter(Open)
		}
	}
}

func (b *Breaker) probed(result Result) {
	if b.probing--; result == Success {
		b.answered++
	}
	if result == Failure {
		b.enter(Open)
	} else if b.answered >= b.options.Probes {
		b.enter(Closed)
	}
}

// Trip opens the breaker, for a caller that knows better than the ratio.
func (b *Breaker) Trip() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.State() != Open {
		b.enter(Open)
	}
}

func (b *Breaker) enter(state State) {
	b.era, b.since, b.probing, b.answered = b.era+1, time.Now(), 0, 0
	b.window = newWindow(b.options.Window)
	// Whoever sees the new state must also see what OnChange made of it.
	if b.options.OnChange != nil {
		b.options.OnChange(state)
	}
	b.state.Store(int32(state))
}
