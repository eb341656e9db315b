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
	// shortGrace is for a client that may have left on the last word, before anything shows that.
	shortGrace = 2 * time.Second
	// endingGrace is for a response that is known to be nearly over.
	endingGrace = 5 * time.Second
	// longGrace is for a call whose cost the reservation does not bound. It is well within the life
	// of a ticket, which is no longer renewed after the hang-up.
	longGrace = 5 * time.Minute
	// graceStep is how soon a change to a shorter time takes effect.
	graceStep = 250 * time.Millisecond
)

// An uncapped stream that its client leaves is charged for the reasoning that it may have hidden.
const (
	// hiddenRate is in tokens a second, and is several times the speed of the models that hide any.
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

// update sets the time by the state of the call. stream is nil until a stream has begun.
func (g *grace) update(e *estimator, stream *llm.Stream) {
	prompt := e.prompt
	span := shortGrace
	switch {
	case stream != nil && stream.HasEnded():
		span = 0
	case prompt.RunsTools, e.hasUnseenInput() && (stream == nil || !stream.KnowsInput()):
		span = longGrace
	case !prompt.Stream && !prompt.CapBinds && prompt.API != llm.Embeddings:
		// The provider bills all of such an answer, whether or not anyone waits for it.
		span = longGrace
	case stream != nil && stream.IsEnding():
		span = endingGrace
	}
	g.nanoseconds.Store(int64(span))
}

// extendTo raises the time to span, unless it is longer already.
func (g *grace) extendTo(span time.Duration) {
	g.nanoseconds.Store(max(g.nanoseconds.Load(), int64(span)))
}

// wait is called when the client hangs up. It blocks until the time has passed, or life has ended.
func (g *grace) wait(life context.Context) {
	began := time.Now()
	for {
		left := time.Duration(g.nanoseconds.Load()) - time.Since(began)
		if left <= 0 || sleep.For(life, min(left, graceStep)) != nil {
			return
		}
	}
}
