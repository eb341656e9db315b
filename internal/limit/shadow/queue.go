package shadow

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// maxJobs is the most jobs that wait for the store. A further job is skipped, so that no
	// decision ever waits for a shadow.
	maxJobs = 8192
	// jobsInGroup is how many jobs fill one of Redis's batches.
	jobsInGroup = 128
	// groupsAtOnce is how many groups are in flight together. The queue needs several in order to
	// keep up with callers, who each have a call of their own in flight.
	groupsAtOnce = 8
	// Jobs wait to share a batch for 1/gatherParts of the shortest time for which any of the
	// trial's shadow counters remembers usage. That wait is kept between leastGather and
	// longestGather.
	gatherParts   = 100
	leastGather   = time.Millisecond
	longestGather = 25 * time.Millisecond
	// ticketRetryAfter is the pause before a finish that found no ticket is tried once more. The
	// job that opens the ticket may still be in another node's queue.
	ticketRetryAfter = 250 * time.Millisecond
)

// queue holds the jobs that wait for a store outside the process.
type queue struct {
	jobs    chan *job
	stop    context.CancelFunc
	running sync.WaitGroup
}

// startQueue starts the queue's goroutine, unless it is running or the store is in memory.
func (r *Runner) startQueue() {
	if r.queue != nil || r.stores.Shared == nil && r.stores.Region == nil {
		return
	}
	ctx, stop := context.WithCancel(context.Background())
	r.queue = &queue{jobs: make(chan *job, maxJobs), stop: stop}
	r.queue.running.Go(func() { r.runQueue(ctx) })
}

// submit queues the job, or runs it at once if that needs no I/O. The caller must not use the job
// afterwards.
func (r *Runner) submit(j *job) {
	switch {
	case len(j.step.Charges) == 0:
		r.endJob(j)
	case r.queue == nil:
		applySeeds(context.Background(), r.stores.Store, j.seeds)
		j.step.Err = r.stores.Apply(context.Background(), &j.step)
		r.endJob(j)
	default:
		select {
		case r.queue.jobs <- j:
		default:
			j.seeds = j.seeds[:0]
			j.step.Err = store.ErrOverloaded
			r.endJob(j)
		}
	}
}

// runQueue gathers jobs into batches and runs them, until the context ends.
func (r *Runner) runQueue(ctx context.Context) {
	const batchSize = jobsInGroup * groupsAtOnce
	waiting := r.queue.jobs
	var batch []*job
	for {
		select {
		case <-ctx.Done():
			return
		case j := <-waiting:
			batch = append(batch[:0], j)
		}
		if len(waiting) < batchSize/2 {
			_ = sleep.For(ctx, batch[0].trial.gather) // If the context ends, the store fails the jobs.
		}
		for len(waiting) > 0 && len(batch) < batchSize {
			batch = append(batch, <-waiting)
		}
		r.runBatch(ctx, batch)
	}
}

// runBatch first copies live usage into the jobs' new shadow counters, and then applies the jobs'
// steps. Each stage runs in concurrent groups, and runBatch blocks until all have ended.
func (r *Runner) runBatch(ctx context.Context, jobs []*job) {
	var groups sync.WaitGroup
	for seeds := range slices.Chunk(firstSeeds(jobs), jobsInGroup) {
		groups.Go(func() { applySeeds(ctx, r.stores.Store, seeds) })
	}
	groups.Wait()
	if sharded, ok := r.stores.Shared.(interface{ Shard(*store.Key) int }); ok && len(jobs) > jobsInGroup {
		for _, j := range jobs {
			j.shard = sharded.Shard(&j.step.Charges[0].Key)
		}
		slices.SortStableFunc(jobs, func(a, b *job) int { return a.shard - b.shard })
	}
	for _, group := range inGroups(jobs) {
		groups.Go(func() { r.applyJobs(ctx, group) })
	}
	groups.Wait()
}

// inGroups divides the jobs into groups that may run concurrently. If any job has a ticket, all
// jobs of one shard stay in one group, and so in order, because a permit must be freed before it is
// taken again.
func inGroups(jobs []*job) (groups [][]*job) {
	ordered := slices.ContainsFunc(jobs, func(j *job) bool { return j.step.Ticket.Action != store.NoTicket })
	for len(jobs) > 0 {
		n := min(len(jobs), jobsInGroup)
		for ordered && n < len(jobs) && jobs[n].shard == jobs[n-1].shard {
			n++
		}
		groups = append(groups, jobs[:n])
		jobs = jobs[n:]
	}
	return groups
}

func (r *Runner) applyJobs(ctx context.Context, jobs []*job) {
	steps := make([]*store.Step, 0, len(jobs))
	for _, j := range jobs {
		steps = append(steps, &j.step)
	}
	r.stores.ApplyEach(ctx, steps)
	for _, j := range jobs {
		r.endJob(j)
	}
}

// endJob counts the job's result and recycles the job. A queued finish that found no ticket is
// first submitted once more.
func (r *Runner) endJob(j *job) {
	for _, s := range j.seeds {
		if s.Err == nil {
			j.trial.tally.noteSeeded(s.hash)
		} else {
			j.step.Err = s.Err
		}
	}
	record := &j.step.Ticket
	foundNoTicket := j.step.Err == nil && record.Action == store.Finish && record.Found == store.TicketGone
	if foundNoTicket && r.queue != nil && !j.retried {
		j.retried = true
		time.AfterFunc(ticketRetryAfter, func() { r.submit(j) })
		return
	}
	if j.isComparison {
		j.count()
	}
	j.trial = nil
	r.jobs.Put(j)
}
