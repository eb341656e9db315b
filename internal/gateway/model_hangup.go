package gateway

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/llm"
)

// After a client has left, the provider is read for one of these times, in the hope of its usage.
const (
	// graceTime is for a client that leaves on the last word, before anything shows it to be that.
	graceTime = 2 * time.Second
	// endingTime is for an answer that is known to be nearly over.
	endingTime = 5 * time.Second
	// unboundedTime is for a call whose cost the reservation does not tell. It is well within the
	// life of a ticket, which is no longer renewed.
	unboundedTime = 5 * time.Minute
	// patienceStep is how soon a change from one of those to a shorter takes effect.
	patienceStep = 250 * time.Millisecond
)

// A stream with no cap that its client leaves is charged for the reasoning that it may have hidden:
// hiddenRate tokens a second, which is several times the speed of the models that hide any. Its
// output is at least leastAbandoned.
const (
	hiddenRate     = 1000
	leastAbandoned = 16 << 10
)

// abandonedOutput is what a stream with no cap is charged if it is cut off after that time. The
// model's longest answer would make a press of "stop" cost many times a whole one.
func abandonedOutput(seen int64, ran time.Duration, answers int64) int64 {
	return max(seen+int64(ran.Seconds()*hiddenRate)*answers, leastAbandoned*answers)
}

// setPatience follows the state of the call. The stream is nil until one has begun.
func (m *modelCall) setPatience(stream *llm.Stream) {
	r := m.request
	patience := graceTime
	switch {
	case stream != nil && stream.HasEnded():
		patience = 0
	case r.RunsTools, m.hasUnseenInput() && (stream == nil || !stream.KnowsInput()):
		patience = unboundedTime
	case !r.Stream && !r.CapBinds && r.API != llm.Embeddings:
		// The provider bills all of such an answer, whether or not anyone waits for it.
		patience = unboundedTime
	case stream != nil && stream.IsEnding():
		patience = endingTime
	}
	m.patience.Store(int64(patience))
}

// awaitUsage is called when the client leaves. It returns when the provider is to be left too.
func (m *modelCall) awaitUsage(life context.Context) {
	for left := time.Now(); ; {
		rest := time.Duration(m.patience.Load()) - time.Since(left)
		if rest <= 0 || sleep.For(life, min(rest, patienceStep)) != nil {
			return
		}
	}
}

// settleAbandoned ends a stream that its client has left, and whose usage did not come. It keeps
// the reservation, and adds what the meter has seen beyond it.
func (m *modelCall) settleAbandoned(meter *llm.Meter, status int) {
	r := m.held
	seen, _ := meter.Bill(m.request, m.input())
	kept := r.estimate
	if meter.KnowsInput() {
		kept.Input = seen.Input
		kept.Cached = seen.Cached
		kept.CacheWrite = seen.CacheWrite
		kept.LongWrite = seen.LongWrite
	}
	if r.isOpenEnded {
		kept.Output = min(kept.Output, abandonedOutput(seen.Output, time.Since(r.began), m.request.Answers))
	}
	kept.Output = max(kept.Output, seen.Output)
	kept.usualOutput = min(max(kept.usualOutput, seen.Output), kept.Output)
	kept.Served = seen.Served
	kept.Uses = seen.Uses
	for tool, reserved := range r.estimate.Uses {
		if kept.Uses == nil {
			kept.Uses = map[string]int64{}
		}
		kept.Uses[tool] = max(kept.Uses[tool], reserved)
	}
	m.settle(kept, false, status)
}
