package llmproxy

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/llm"
)

// After a client has hung up, the provider is still read for one of these times, in the hope that
// it reports its usage.
const (
	// shortGrace is the default. It covers a client that left after the last word, before any event
	// showed that the response was ending.
	shortGrace = 2 * time.Second
	// endingGrace is for a response that is known to be nearly over.
	endingGrace = 5 * time.Second
	// longGrace is for a call whose cost the reservation does not bound. It is well within the life
	// of a ticket, which is no longer renewed after the hang-up.
	longGrace = 5 * time.Minute
	// graceStep is how often a wait checks whether its grace period has been shortened.
	graceStep = 250 * time.Millisecond
)

// These constants estimate the hidden reasoning tokens for which an uncapped stream is charged if
// its client hangs up.
const (
	// hiddenRate is the assumed speed of hidden reasoning, in tokens per second. It is several
	// times the speed of the models that hide their reasoning.
	hiddenRate = 1000
	// minAbandonedOutput is the least that each of the stream's answers is charged, in tokens.
	minAbandonedOutput = 16 << 10
)

// abandonedOutput returns the output tokens to charge for an uncapped stream that was cut off after
// running for the given time. Charging the model's longest answer would make a press of "stop" cost
// many times a whole answer.
func abandonedOutput(seen int64, ran time.Duration, answers int64) int64 {
	return max(seen+int64(ran.Seconds()*hiddenRate)*answers, minAbandonedOutput*answers)
}

// grace is how long a call's provider is still read after the client has hung up. One goroutine may
// change it while another waits.
type grace struct {
	nanoseconds atomic.Int64
}

// update chooses how long the provider is still read after a hang-up, from the state of the call.
// stream is nil until a stream has begun.
func (g *grace) update(e *estimator, stream *llm.Stream) {
	prompt := e.prompt
	span := shortGrace
	switch {
	case stream != nil && stream.HasEnded():
		span = 0
	case prompt.RunsTools, e.hasUnseenInput() && (stream == nil || !stream.KnowsInput()):
		span = longGrace
	case !prompt.Stream && !prompt.CapBinds && prompt.API != llm.Embeddings:
		// The provider bills all of an uncapped answer that is not streamed, whether or not anyone
		// waits for it.
		span = longGrace
	case stream != nil && stream.IsEnding():
		span = endingGrace
	}
	g.nanoseconds.Store(int64(span))
}

// extendTo raises the grace period to span, unless it is longer already.
func (g *grace) extendTo(span time.Duration) {
	g.nanoseconds.Store(max(g.nanoseconds.Load(), int64(span)))
}

// wait is called when the client hangs up. It blocks until the grace period has passed, or life has
// ended.
func (g *grace) wait(life context.Context) {
	began := time.Now()
	for {
		left := time.Duration(g.nanoseconds.Load()) - time.Since(began)
		if left <= 0 || sleep.For(life, min(left, graceStep)) != nil {
			return
		}
	}
}
