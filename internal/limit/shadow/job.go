package shadow

import (
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/ticket"
)

// job is one step on shadow counters: either the charges for a request, or the finish or renewal of
// their ticket. Jobs are recycled.
type job struct {
	trial *Trial
	// seeds are the steps that copy live usage into new shadow counters. They must be applied
	// before step.
	seeds []*seed
	step  store.Step
	// owners and terms hold the limit and key, and the ticket's terms, of each of the step's
	// charges.
	owners []limitKey
	terms  []ticket.Terms
	// needsFinish says that some charge takes a permit or depends on the response's status.
	needsFinish bool
	// shard is the store's shard for the first charge. It is set only when a batch of jobs is
	// sorted by shard.
	shard int
	// retried says that the job is a finish that has already found its ticket missing once.
	retried bool

	// isComparison says that the job's result is counted. admitted and caller then describe the
	// live decision.
	isComparison, admitted bool
	caller                 uint64
	// liveDenier is what denied the request under the live policy. shadowDenier is what would deny
	// it under the candidate, and has no name if nothing would.
	liveDenier, shadowDenier limitKey
	// keys holds the bytes of the job's limitKeys, which must outlast the call.
	keys []byte
}

// limitKey is a limit and one of its keys. For a denial that no limit gave, it has only a name.
type limitKey struct {
	name  string
	limit *policy.Limit
	key   []byte
}

// newJob returns an empty job of the trial.
func (t *Trial) newJob() *job {
	j, ok := t.runner.jobs.Get().(*job)
	if !ok {
		j = &job{}
	}
	j.trial = t
	j.seeds = j.seeds[:0]
	j.owners = j.owners[:0]
	j.terms = j.terms[:0]
	j.keys = j.keys[:0]
	j.step.Charges = j.step.Charges[:0]
	j.step.Ticket = store.Ticket{}
	j.step.Err = nil
	j.needsFinish = false
	j.retried = false
	j.isComparison = false
	j.liveDenier = limitKey{name: decision.ByLookup}
	j.shadowDenier = limitKey{}
	return j
}

// noteLiveDecision copies the live verdict into the job, and marks the job to be counted as a
// comparison.
func (j *job) noteLiveDecision(c *Call) {
	j.isComparison = true
	j.admitted = c.Decision.Allowed
	j.caller = c.Caller
	if !j.admitted && c.Decision.Deciding != nil {
		j.liveDenier = j.limitKeyOf(c.Decision.Deciding.Applied)
	}
}

// limitKeyOf returns the applied limit and a copy of its key, which lasts as long as the job.
func (j *job) limitKeyOf(a *policy.Applied) limitKey {
	from := len(j.keys)
	j.keys = append(j.keys, a.Key...)
	return limitKey{a.Limit.Name, a.Limit, j.keys[from:]}
}

// addTicket appends a ticket for the shadow counters to the decision's ticket, so that a finish on
// any node corrects them too.
func (j *job) addTicket(d *decision.Decision) {
	added := ticket.Ticket{Charges: j.step.Charges, Terms: j.terms}
	text, id := added.Encode()
	if d.Ticket == "" {
		d.Hold = ticket.DefaultLife * time.Microsecond
	}
	d.Ticket += ticket.ShadowMark + text
	// A caller frees permits only if it knows that it holds some, so the decision must report the
	// permits of the shadow counters too. Those permits do not shorten Decision.Hold.
	d.HoldsPermits = d.HoldsPermits || ticket.SpansOf(j.step.Charges).HasPermits
	life := max(added.Life(), d.Hold.Microseconds())
	j.step.Ticket = store.Ticket{Action: store.Open, ID: id, Life: life, Optional: true}
}

// count compares the shadow verdict with the live verdict, and adds the result to the trial's
// counts, once the job's step has outcomes.
func (j *job) count() {
	t := j.trial
	if j.step.Err != nil {
		t.tally.skipped.Add(1)
		return
	}
	charges := j.step.Charges
	for i := range charges {
		hasSecond := i+1 < len(charges) && charges[i+1].Otherwise
		if charges[i].Outcome.Wait != 0 && !hasSecond && j.shadowDenier.name == "" {
			j.shadowDenier = j.owners[i]
		}
	}
	shadowDenies := j.shadowDenier.name != ""
	switch {
	case t.guard != nil:
		t.guard.count(j.caller, !j.admitted, shadowDenies)
	case shadowDenies && j.admitted:
		key := t.describeKey(t.candidate, j.shadowDenier)
		t.tally.add(j.shadowDenier.name, key, decision.Difference{NewlyDenied: 1})
	case !shadowDenies && !j.admitted:
		key := t.describeKey(t.live, j.liveDenier)
		t.tally.add(j.liveDenier.name, key, decision.Difference{NewlyAdmitted: 1})
	}
	t.tally.compared.Add(1)
}

// describeKey returns a key of policy p as operators see it. It hides a key with an attribute that
// only the other policy keeps secret. A shadow needs no approval, so it must not reveal secrets.
func (t *Trial) describeKey(p *policy.Policy, k limitKey) string {
	const longest = 200
	if k.limit == nil {
		return ""
	}
	isSecretInOther := func(name string) bool {
		return (t.live.IsSecret(name) || t.candidate.IsSecret(name)) && !p.IsSecret(name)
	}
	if slices.ContainsFunc(p.Per(k.limit), isSecretInOther) {
		return "(secret)"
	}
	text := p.DescribeKey(k.limit, k.key)
	return strings.ToValidUTF8(text[:min(len(text), longest)], "")
}
