package engine

import (
	"time"

	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/shadow"
)

// Version is a policy together with its version number.
type Version struct {
	*policy.Policy
	Number int64
}

// Plan has the policy versions that an engine decides by. An engine swaps its whole plan at once,
// and never modifies a plan in force, so such a plan is safe for concurrent use.
type Plan struct {
	// Enforced decides every request that a canary does not pick.
	Enforced Version
	// Candidate is the version that is being rolled out. Its Policy is nil if there is none.
	Candidate Version
	// Canary picks the callers whose requests the candidate decides. If it is nil, the candidate
	// runs in shadow.
	Canary *policy.Canary
	// Run identifies this period of comparing two versions in shadow, and is the same on every
	// node. A canary has a Run only if it has an error budget: the enforced version then runs in
	// shadow for the canary's callers.
	Run string
	// Since is when the period that Run identifies began.
	Since time.Time

	// trial runs whichever version is in shadow, and is nil if none is.
	trial *shadow.Trial
}

// Policies returns the candidate's policy, if there is a candidate, and then the enforced policy.
func (p *Plan) Policies() []*policy.Policy {
	if p.Candidate.Policy == nil {
		return []*policy.Policy{p.Enforced.Policy}
	}
	return []*policy.Policy{p.Candidate.Policy, p.Enforced.Policy}
}

// chargedPolicies is like Policies, but leaves out a candidate in shadow, which charges separate
// shadow counters instead of its own tables.
func (p *Plan) chargedPolicies() []*policy.Policy {
	if p.Canary == nil {
		return []*policy.Policy{p.Enforced.Policy}
	}
	return p.Policies()
}

// versions yields the number and the policy of the enforced version, and then of any candidate.
func (p *Plan) versions(yield func(int64, *policy.Policy) bool) {
	if yield(p.Enforced.Number, p.Enforced.Policy) && p.Candidate.Policy != nil {
		yield(p.Candidate.Number, p.Candidate.Policy)
	}
}

// Reads reports whether an attribute can make a difference to either version.
func (p *Plan) Reads(name string) bool {
	return p.Enforced.Reads(name) || p.Candidate.Policy != nil && p.Candidate.Reads(name)
}

// IsSecret reports whether either version keeps the attribute's values hidden.
func (p *Plan) IsSecret(name string) bool {
	return p.Enforced.IsSecret(name) || p.Candidate.Policy != nil && p.Candidate.IsSecret(name)
}

// versionFor returns the version that decides the call. In a canary it also sets c.caller.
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

// Plan returns the plan in force, which the caller must not modify. It never blocks.
func (e *Engine) Plan() *Plan { return e.plan.Load() }

// Policy returns the enforced policy and its version number. It never blocks.
func (e *Engine) Policy() (*policy.Policy, int64) {
	v := &e.plan.Load().Enforced
	return v.Policy, v.Number
}

// SetPolicy enforces p under the next version number, and drops any candidate. It may block as
// SetPlan does.
func (e *Engine) SetPolicy(p *policy.Policy) {
	e.publishing.Lock()
	defer e.publishing.Unlock()
	e.publish(&Plan{Enforced: Version{p, e.plan.Load().Enforced.Number + 1}})
}

// SetPlan puts p in force for every decision that begins after it returns. If p has new budgets, or
// new limits in units, SetPlan blocks while the store and the other nodes learn of their tables.
// Decisions go on under the previous plan meanwhile.
func (e *Engine) SetPlan(p Plan) {
	e.publishing.Lock()
	defer e.publishing.Unlock()
	e.publish(&p)
}

// publish readies the region, the shadow and the store for a plan, and then puts the plan in force.
// The caller must hold e.publishing.
func (e *Engine) publish(p *Plan) {
	if e.stores.Region != nil {
		e.stores.Region.SetPolicy(p.Enforced.Policy, e.plan.Load().Policies(), p.Candidate.Policy)
	}
	rollout := shadow.Rollout{Enforced: p.Enforced.Policy, Candidate: p.Candidate.Policy, Run: p.Run, Since: p.Since}
	switch {
	case p.Candidate.Policy != nil && p.Canary == nil:
		p.trial = e.shadow.Start(rollout)
	case p.Canary != nil && p.Run != "":
		p.trial = e.shadow.StartGuard(rollout, p.Canary)
	default:
		p.trial = nil
	}
	e.stores.SetPolicies(p.chargedPolicies())
	e.plan.Store(p)
}
