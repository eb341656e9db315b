package engine

import (
	"time"

	"github.com/weirhq/weir/internal/limit/policy"
)

// Version is a policy and its number.
type Version struct {
	*policy.Policy
	Number int64
}

// Plan is all that an engine decides by, and is swapped as one.
type Plan struct {
	Enforced Version
	// Candidate has no policy unless a version is being rolled out.
	Candidate Version
	// Canary picks who gets the candidate. Without one, the candidate is in shadow.
	Canary *policy.Canary
	// Run names a stay in shadow, the same on every node, and Since is when it began.
	// A canary has one if it is guarded: the enforced version then runs in shadow for its callers.
	Run   string
	Since time.Time

	trial *trial
}

// Policies lists the enforced one last.
func (p *Plan) Policies() []*policy.Policy {
	if p.Candidate.Policy == nil {
		return []*policy.Policy{p.Enforced.Policy}
	}
	return []*policy.Policy{p.Candidate.Policy, p.Enforced.Policy}
}

// Reads reports whether an attribute can make a difference to either version.
func (p *Plan) Reads(name string) bool {
	return p.Enforced.Reads(name) || p.Candidate.Policy != nil && p.Candidate.Reads(name)
}

// IsSecret reports whether either version keeps the attribute's values hidden.
func (p *Plan) IsSecret(name string) bool {
	return p.Enforced.IsSecret(name) || p.Candidate.Policy != nil && p.Candidate.IsSecret(name)
}

// Plan is the one in force. It must not be changed.
func (e *Engine) Plan() *Plan { return e.current.Load() }

// Policy is the enforced policy, and its version.
func (e *Engine) Policy() (*policy.Policy, int64) {
	v := &e.current.Load().Enforced
	return v.Policy, v.Number
}

// SetPolicy enforces a policy under the next number.
func (e *Engine) SetPolicy(p *policy.Policy) {
	e.publishing.Lock()
	defer e.publishing.Unlock()
	e.publish(&Plan{Enforced: Version{p, e.current.Load().Enforced.Number + 1}})
}

// SetPlan swaps the plan for the next decision on.
func (e *Engine) SetPlan(p Plan) {
	e.publishing.Lock()
	defer e.publishing.Unlock()
	e.publish(&p)
}

func (e *Engine) publish(p *Plan) {
	if e.region != nil {
		e.region.SetPolicy(p.Enforced.Policy, e.current.Load().Policies(), p.Candidate.Policy)
	}
	p.trial = nil
	if p.Candidate.Policy != nil && p.Canary == nil {
		p.trial = e.newTrial(p, &e.tally, policy.Recounted(p.Enforced.Policy, p.Candidate.Policy))
	} else if p.Canary != nil && p.Run != "" {
		p.trial = e.newGuard(p)
	}
	e.announceTables(p, e.current.Load())
	e.current.Store(p)
}

// versionFor is the one that answers the call.
func (p *Plan) versionFor(c *Call) *Version {
	if p.Canary != nil {
		var picked bool
		c.caller, picked = p.Canary.Picks(&c.evaluation, c.Attributes)
		if picked {
			return &p.Candidate
		}
	}
	return &p.Enforced
}
