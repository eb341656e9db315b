package jobs

import (
	"time"

	"github.com/weirhq/weir/internal/base/sleep"
)

// turnsAtOnce is the span of time for which a worker may reserve start times in one call to its
// Pacer.
const turnsAtOnce = 20 * time.Millisecond

// call is one planned call of the handler: a batch of jobs and the permit to run it.
type call struct {
	batch  []*takenJob
	permit *permit
}

// dispatch forms batches of the prefetched jobs, gets a concurrency permit and a start time for
// each batch, and starts it. It returns when the worker stops.
func (w *worker) dispatch() {
	trimmed := time.Now()
	for w.stopping.Err() == nil {
		if time.Since(trimmed) > permitReuse/4 {
			w.permits.releaseExpired()
			trimmed = time.Now()
		}
		if w.isHeld() {
			w.returnPrefetched(nil)
			w.permits.releaseIdle()
			_ = sleep.For(w.stopping, tick) // The loop's condition handles a cancellation.
		} else if calls := w.gather(); calls != nil {
			w.start(calls)
		}
	}
}

// gather waits for one batch and its permit, and adds further batches that are ready now, up to
// turnsAtOnce's worth of jobs. It returns nil if no job arrives soon or the worker must start none
// now.
func (w *worker) gather() (calls []call) {
	first := call{batch: w.nextBatch(tick, w.BatchWait)}
	if first.batch == nil {
		w.permits.releaseIdle()
		return nil
	}
	for first.permit == nil {
		if w.isHeld() {
			w.returnPrefetched(first.batch)
			return nil
		}
		first.permit = w.permits.get(w.stopping)
	}
	calls = append(calls, first)
	maxJobs := 0
	if interval := w.pacer.Interval(); interval > 0 {
		maxJobs = int(turnsAtOnce / interval)
	}
	for (len(calls)+1)*w.BatchSize <= maxJobs && len(w.ready) >= w.BatchSize {
		next := call{permit: w.permits.tryGet(w.stopping)}
		if next.permit == nil {
			break
		}
		next.batch = w.nextBatch(0, 0)
		if next.batch == nil {
			w.permits.put(next.permit)
			break
		}
		calls = append(calls, next)
	}
	return calls
}

// nextBatch returns up to BatchSize jobs that should run, or nil if there is none. It waits up to
// forFirst for the first job, and then up to forRest for the others.
func (w *worker) nextBatch(forFirst, forRest time.Duration) (batch []*takenJob) {
	until := time.Now().Add(forFirst)
	for len(batch) < w.BatchSize {
		t := w.nextReady(min(time.Until(until), tick))
		switch {
		case t == nil && !time.Now().Before(until):
			return batch
		case t != nil && w.shouldRun(t):
			batch = append(batch, t)
			if len(batch) == 1 {
				until = time.Now().Add(forRest)
			}
			// Keep half of the time before the job's deadline for getting a permit and a start
			// time.
			if half := time.Until(t.deadline) / 2; half < time.Until(until) {
				until = time.Now().Add(half)
			}
		case w.isHeld(), batch != nil && !time.Now().Before(until):
			return batch
		}
	}
	return batch
}

// nextReady returns the next prefetched job, or nil if none arrives within wait. It wakes the
// receive loop when there is room to prefetch more.
func (w *worker) nextReady(wait time.Duration) (t *takenJob) {
	if len(w.ready) > 0 {
		t = <-w.ready
	} else if wait > 0 {
		select {
		case t = <-w.ready:
		case <-time.After(wait):
		}
	}
	if t != nil && len(w.ready) <= w.prefetch {
		select {
		case w.drained <- struct{}{}:
		default:
		}
	}
	return t
}

// start blocks until the Pacer grants start times for all the calls' jobs, and runs each call in
// its own goroutine when its time comes. A call that gets no start time returns its jobs to the
// broker.
func (w *worker) start(calls []call) {
	count := 0
	for _, c := range calls {
		count += len(c.batch)
	}
	turn := w.awaitTurn(count)
	for _, c := range calls {
		at := turn
		w.calls.Add(1)
		w.busy.Go(func() {
			defer w.calls.Add(-1)
			defer w.permits.put(c.permit)
			if at.IsZero() || sleep.For(w.stopping, time.Until(at)) != nil {
				returnToBroker(c.batch)
			} else {
				w.attempt(c.batch)
			}
		})
		if !turn.IsZero() {
			turn = turn.Add(time.Duration(len(c.batch)) * w.pacer.Interval())
		}
	}
}

// awaitTurn asks the Pacer until it grants start times for count jobs, and returns the first of
// them. It returns the zero time if the worker must stop starting jobs before then.
func (w *worker) awaitTurn(count int) time.Time {
	nextAsk := time.Now()
	for !w.isHeld() {
		if time.Until(nextAsk) <= 0 {
			turn, retryAfter := w.pacer.TakeTurns(w.stopping, count)
			if !turn.IsZero() {
				return turn
			}
			nextAsk = time.Now().Add(min(max(retryAfter, askEvery), time.Second))
		}
		_ = sleep.For(w.stopping, min(time.Until(nextAsk), tick)) // The loop's condition handles a cancellation.
	}
	return time.Time{}
}

// returnPrefetched returns the batch and every prefetched job to the broker, so that other workers
// can run them.
func (w *worker) returnPrefetched(batch []*takenJob) {
	returnToBroker(batch)
	for len(w.ready) > 0 {
		t := <-w.ready
		if t.screened != nil {
			<-t.screened
		}
		if !t.isSettled {
			t.Retry(0)
		}
	}
}

// returnToBroker has the broker deliver the jobs again at once. That does not count as an attempt.
func returnToBroker(batch []*takenJob) {
	for _, t := range batch {
		t.Retry(0)
	}
}
