package jobs

import (
	"maps"
	"sync"
	"time"
)

const (
	// broadRefusal is how many different jobs or callers the upstream must refuse in a row before
	// other jobs wait too.
	broadRefusal = 10
	// The wait that refusals impose on other jobs doubles from firstBackoff to longestBackoff while
	// the refusals go on. It stays short, since only another attempt can show whether the other
	// jobs would be refused at all.
	firstBackoff   = time.Second
	longestBackoff = time.Minute
)

// refusals decides which other jobs wait when a job is refused, which means that it fails with a
// RetryAfter. Ten refused jobs of one caller hold back that caller, and ten refused callers hold
// back the whole queue. A job whose caller is unknown counts as a caller of its own. It is safe for
// concurrent use.
type refusals struct {
	mu sync.Mutex
	// revision is the revision of the stored pause. Resuming the queue changes it, which ends every
	// wait.
	revision int64
	queue    streak
	callers  map[callerTag]*streak
	pruned   time.Time
}

// refused identifies a refused job or a refused caller. Only one of its fields is set.
type refused struct {
	job    token
	caller callerTag
}

// streak tracks the refusals since the last success, for one caller or for the whole queue.
type streak struct {
	// counted is the set of the jobs or callers that were refused since the last wait.
	counted map[refused]bool
	// step is the current backoff.
	step time.Duration
	// until is the end of the last wait, and latest the time of the last refusal.
	until, latest time.Time
}

// add counts one refusal. It returns how long to wait if this refusal starts a wait, and otherwise
// zero.
func (s *streak) add(who refused, o Outcome, now time.Time) time.Duration {
	s.latest = now
	if now.Before(s.until) {
		return 0 // This refusal comes from a call that began before the current wait.
	}
	if s.counted == nil {
		s.counted = map[refused]bool{}
	}
	s.counted[who] = true
	if len(s.counted) < broadRefusal {
		return 0
	}
	s.counted = nil
	s.step = min(max(2*s.step, firstBackoff), longestBackoff)
	wait := min(s.step, o.RetryAfter)
	if o.IsOutage {
		wait = min(longestBackoff, o.RetryAfter)
	}
	s.until = now.Add(wait)
	return wait
}

// record counts the outcomes of one call of the handler, and returns how long the whole queue
// should wait. A refused batch counts as one refusal, since a single job may be the cause.
func (r *refusals) record(batch []*takenJob, outcomes []Outcome, revision int64, now time.Time) (wait time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.prune(revision, now)
	first := -1
	hasSuccess := false
	for i, o := range outcomes {
		switch {
		case o.Err == nil:
			hasSuccess = true
			wait = max(wait, o.RetryAfter)
			delete(r.callers, batch[i].caller)
		case first < 0 && o.RetryAfter > 0 && !o.IsUntried:
			first = i
		}
	}
	if hasSuccess {
		r.queue = streak{}
	}
	if hasSuccess || first < 0 {
		return wait
	}
	t := batch[first]
	o := outcomes[first]
	if t.caller == 0 || len(batch) > 1 {
		return r.queue.add(refused{job: t.token}, o, now)
	}
	if r.callers[t.caller] == nil {
		r.callers[t.caller] = &streak{}
	}
	r.callers[t.caller].add(refused{job: t.token}, o, now)
	return r.queue.add(refused{caller: t.caller}, o, now)
}

// waitOf returns how much longer a caller's jobs wait, or zero.
func (r *refusals) waitOf(caller callerTag, revision int64, now time.Time) time.Duration {
	if caller == 0 {
		return 0
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.prune(revision, now)
	if s := r.callers[caller]; s != nil && now.Before(s.until) {
		return s.until.Sub(now)
	}
	return 0
}

// prune forgets all refusals if the queue has been resumed, and otherwise the callers that have not
// been refused lately.
func (r *refusals) prune(revision int64, now time.Time) {
	if r.callers == nil || r.revision != revision {
		r.revision = revision
		r.queue = streak{}
		r.callers = map[callerTag]*streak{}
	}
	if now.Sub(r.pruned) > longestBackoff {
		r.pruned = now
		maps.DeleteFunc(r.callers, func(_ callerTag, s *streak) bool { return now.Sub(s.latest) > 2*longestBackoff })
	}
}
