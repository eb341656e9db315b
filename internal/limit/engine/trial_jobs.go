package engine

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// maxJobs wait for the store. One more is skipped, so that no answer ever waits for a shadow.
	maxJobs = 8192
	// A group fills one of Redis's batches. As many go at once as it takes to keep up with callers, who each have a call in flight.
	jobsInGroup, groupsAtOnce = 128, 8
	// Jobs wait to share a batch for this part of the time in which the quickest twin forgets, within these bounds.
	gatherParts                = 100
	leastGather, longestGather = time.Millisecond, 25 * time.Millisecond
	// openedBy is how long another node may take to open a ticket that this one is asked to finish.
	openedBy = 250 * time.Millisecond
	// trialMark joins a ticket, which may be empty, and the candidate's own.
	trialMark = "."
)

// job is a decision's charges on twin counters, or the finish of their ticket.
type job struct {
	engine *Engine
	trial  *trial
	seeds  []*seed
	step   store.Step
	// owners and terms have one for each charge.
	owners      []suspect
	terms       []chargeTerms
	needsFinish bool
	shard       int
	caller      uint64

	// counts is false for what is no decision.
	counts, admitted, retried bool
	// denier refused the request live, and refuser in the candidate.
	denier, refuser suspect
	keys            []byte
}

// suspect is a limit and one of its keys, or only a name.
type suspect struct {
	name  string
	limit *policy.Limit
	key   []byte
}

func (j *job) suspect(a *policy.Applied) suspect {
	from := len(j.keys)
	j.keys = append(j.keys, a.Key...)
	return suspect{a.Limit.Name, a.Limit, j.keys[from:]}
}

// trials is the queue of jobs. It is nil until the first shadow, and for a store in the node's memory.
type trials struct {
	queue   chan *job
	stop    context.CancelFunc
	running sync.WaitGroup
}

func (e *Engine) startTrials() {
	if e.trials != nil || e.shared == nil && e.region == nil {
		return
	}
	ctx, stop := context.WithCancel(context.Background())
	e.trials = &trials{queue: make(chan *job, maxJobs), stop: stop}
	e.trials.running.Go(func() { e.runJobs(ctx) })
}

// newJob takes no call for a job that is no decision.
func (e *Engine) newJob(t *trial, c *Call) *job {
	j, ok := e.jobs.Get().(*job)
	if !ok {
		j = &job{engine: e}
	}
	j.trial = t
	j.seeds = j.seeds[:0]
	j.owners = j.owners[:0]
	j.terms = j.terms[:0]
	j.keys = j.keys[:0]
	j.step.Charges = j.step.Charges[:0]
	j.step.Ticket = store.Ticket{}
	j.step.Err = nil
	j.needsFinish, j.retried, j.denier, j.refuser = false, false, suspect{name: ByLookup}, suspect{}
	j.counts = c != nil && !c.Record
	if j.counts {
		j.admitted = c.Decision.Allowed
		j.caller = c.caller
		if !j.admitted && c.Decision.Deciding != nil {
			j.denier = j.suspect(c.Decision.Deciding.Applied)
		}
	}
	return j
}

func (e *Engine) submit(j *job) {
	switch {
	case len(j.step.Charges) == 0:
		e.endJob(j)
	case e.trials == nil:
		e.plant(context.Background(), j.seeds)
		j.step.Err = e.store.Apply(context.Background(), &j.step)
		e.endJob(j)
	default:
		select {
		case e.trials.queue <- j:
		default:
			j.seeds = j.seeds[:0]
			j.step.Err = store.ErrOverloaded
			e.endJob(j)
		}
	}
}

func (e *Engine) runJobs(ctx context.Context) {
	var jobs []*job
	for queue := e.trials.queue; ; jobs = jobs[:0] {
		select {
		case <-ctx.Done():
			return
		case j := <-queue:
			jobs = append(jobs, j)
		}
		if len(queue) < jobsInGroup*groupsAtOnce/2 {
			_ = sleep.For(ctx, jobs[0].trial.gather) // the store then fails them
		}
		for len(queue) > 0 && len(jobs) < jobsInGroup*groupsAtOnce {
			jobs = append(jobs, <-queue)
		}
		var groups sync.WaitGroup
		for some := range slices.Chunk(firstSeeds(jobs), jobsInGroup) {
			groups.Go(func() { e.plant(ctx, some) })
		}
		groups.Wait()
		if sharded, ok := e.shared.(interface{ Shard(*store.Key) int }); ok && len(jobs) > jobsInGroup {
			for _, j := range jobs {
				j.shard = sharded.Shard(&j.step.Charges[0].Key)
			}
			slices.SortStableFunc(jobs, func(a, b *job) int { return a.shard - b.shard })
		}
		for _, group := range inGroups(jobs) {
			groups.Go(func() { e.applyJobs(ctx, group) })
		}
		groups.Wait()
	}
}

// inGroups keeps a shard's jobs together if there are tickets, since a permit must be freed before it is taken again.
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

func (e *Engine) applyJobs(ctx context.Context, jobs []*job) {
	steps := make([]*store.Step, 0, len(jobs))
	for _, j := range jobs {
		steps = append(steps, &j.step)
	}
	e.store.ApplyEach(ctx, steps)
	for _, j := range jobs {
		e.endJob(j)
	}
}

func (e *Engine) endJob(j *job) {
	for _, s := range j.seeds {
		if s.Err == nil {
			j.trial.tally.noteSeeded(s.name)
		} else {
			j.step.Err = s.Err
		}
	}
	if ticket := &j.step.Ticket; e.trials != nil && ticket.Action == store.Finish && ticket.Found == store.TicketGone &&
		j.step.Err == nil &&
		!j.retried {
		j.retried = true
		time.AfterFunc(openedBy, func() { e.submit(j) })
		return
	}
	if j.counts {
		j.count()
	}
	j.trial = nil
	e.jobs.Put(j)
}

func (j *job) count() {
	t := j.trial
	charges := j.step.Charges
	if j.step.Err != nil {
		t.tally.skipped.Add(1)
		return
	}
	for i := range charges {
		if hasSecond := i+1 < len(charges) &&
			charges[i+1].Otherwise; charges[i].Outcome.Wait != 0 && !hasSecond &&
			j.refuser.name == "" {
			j.refuser = j.owners[i]
		}
	}
	switch refused := j.refuser.name != ""; {
	case t.guard != nil:
		t.guard.count(j.caller, !j.admitted, refused)
	case refused && j.admitted:
		t.tally.add(j.refuser.name, t.describe(t.Candidate.Policy, j.refuser), Difference{NewlyDenied: 1})
	case !refused && !j.admitted:
		t.tally.add(j.denier.name, t.describe(t.Enforced.Policy, j.denier), Difference{NewlyAdmitted: 1})
	}
	t.tally.compared.Add(1)
}

// describe hides what only the other version keeps secret, since a shadow needs no approval.
func (t *trial) describe(p *policy.Policy, s suspect) string {
	const longest = 200
	if s.limit == nil {
		return ""
	}
	if slices.ContainsFunc(p.Per(s.limit), func(name string) bool { return t.IsSecret(name) && !p.IsSecret(name) }) {
		return "(secret)"
	}
	text := p.DescribeKey(s.limit, s.key)
	return strings.ToValidUTF8(text[:min(len(text), longest)], "")
}

// addTicket lets any node's finish correct the twins too.
func (j *job) addTicket(d *Decision) {
	t := ticket{charges: j.step.Charges, terms: j.terms}
	text, id := t.encode()
	_, _, permits := spans(j.step.Charges)
	if d.Ticket == "" {
		d.Hold = micros(ticketLife)
	}
	d.Ticket += trialMark + text
	// A holder of permits frees them, so the candidate's must show, but they shorten no hold.
	d.HoldsPermits = d.HoldsPermits || permits
	j.step.Ticket = store.Ticket{Action: store.Open, ID: id, Life: max(t.life(), d.Hold.Microseconds()), Optional: true}
}

// redeemTrial finishes or renews the candidate's part of a ticket, in the background.
func (e *Engine) redeemTrial(t ticket, id store.TicketID, usage *Usage) {
	current := e.current.Load().trial
	if current == nil || len(t.charges) == 0 {
		return
	}
	j := e.newJob(current, nil)
	if usage == nil {
		j.step = *t.renewal(id)
	} else if step, err := t.finishing(id, *usage); err == nil {
		j.step = *step
	}
	e.submit(j)
}
