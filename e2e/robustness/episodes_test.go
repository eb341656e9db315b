package robustness

import (
	"math"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
)

const (
	// warmUp lets the nodes count each other, and the first charges grow older than a loss may take.
	warmUp = 3 * time.Second
	// recovery outlasts the ramp, and the time that the model gives a node to catch up.
	recovery = 4500 * time.Millisecond
)

// planner draws a whole schedule before anything runs, so that it depends on the seed alone.
type planner struct {
	*rand.Rand
	nodes    int
	steps    []step
	editions []history.Edition
}

func newPlan(s scenario) *planner {
	p := &planner{
		Rand: rand.New(rand.NewPCG(s.seed, 0)), nodes: len(s.topology),
		editions: []history.Edition{{Budget: budgetSize, Decimals: 2}},
	}
	s.plan(p)
	return p
}

func (p *planner) add(steps ...step) { p.steps = append(p.steps, steps...) }

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// waitUpTo adds a wait of a random length.
func (p *planner) waitUpTo(most time.Duration) {
	p.add(wait(time.Duration(p.Int64N(most.Milliseconds())) * time.Millisecond))
}

// edit adds an edition that differs from the last by the change, and returns its number.
func (p *planner) edit(change func(*history.Edition)) int {
	edition := p.editions[len(p.editions)-1]
	change(&edition)
	p.editions = append(p.editions, edition)
	return len(p.editions) - 1
}

func (p *planner) anyEdit() int {
	return p.edit(pick(p.Rand, changeSize, changeDecimals, changeTimezone))
}

// changeSize goes back and forth between two sizes.
func changeSize(e *history.Edition) { e.Budget = 2*budgetSize + 100 - e.Budget }

// changeDecimals goes back and forth between 2 and 6.
func changeDecimals(e *history.Edition) { e.Decimals = 8 - e.Decimals }

// changeTimezone goes back and forth between UTC and a zone that is in the same month.
func changeTimezone(e *history.Edition) {
	switch {
	case e.Timezone != "":
		e.Timezone = ""
	case isEarlyInMonth():
		e.Timezone = "Asia/Shanghai"
	default:
		e.Timezone = "America/New_York"
	}
}

// isEarlyInMonth looks ahead, since a run waits for a month that is about to begin.
func isEarlyInMonth() bool { return time.Now().Add(longestRun()).UTC().Day() <= 15 }

// episode adds some faults, and the steps that undo them.
type episode func(*planner)

var everyEpisode = []episode{
	outage, outageWithRestarts, outageWithRestarts, outageWithEdit, dataLoss, dataLoss, dataLossWithNodeAway,
	nodeAway, disconnection, rollout, editAndKill,
}

// addEpisodes lets the fleet recover from most episodes, and runs the others into the next.
func (p *planner) addEpisodes(count int, episodes []episode) {
	for i := range count {
		pick(p.Rand, episodes...)(p)
		switch {
		case i == count-1:
		case p.IntN(4) == 0:
			p.waitUpTo(time.Second)
		default:
			p.add(steady(recovery))
		}
	}
}

// withBackendFaults returns the episodes, most of them with a queue's backend that refuses jobs
// meanwhile, and some with a route that is renamed just before. It draws from a source of its own, so
// that it does not change which episodes a seed has.
func withBackendFaults(seed uint64, episodes []episode) []episode {
	source := rand.New(rand.NewPCG(seed, math.MaxUint64))
	var extended []episode
	for _, inner := range episodes {
		extended = append(extended, func(p *planner) {
			status := pick(source, 0, http.StatusNotFound, http.StatusUnauthorized, http.StatusServiceUnavailable)
			if status != 0 {
				p.add(refuseJobs(status), wait(500*time.Millisecond))
			}
			if source.IntN(2) == 0 {
				p.add(renameRoute())
			}
			inner(p)
			if status != 0 {
				p.add(takeJobs())
			}
		})
	}
	return extended
}

// beginOutage takes Redis away in some way, and returns the step that brings it back.
func (p *planner) beginOutage() step {
	switch p.IntN(4) {
	case 0:
		p.add(pauseStore())
		return resumeStore()
	case 1:
		p.add(killStore(keepingData))
		return startStore()
	default:
		return p.beginLossyOutage()
	}
}

func (p *planner) beginLossyOutage() step {
	if p.IntN(2) == 0 {
		p.add(killStore(losingData))
		return startStore()
	}
	p.add(lagReplica(), wait(2*time.Second))
	p.waitUpTo(2 * time.Second)
	p.add(killPrimary())
	return promoteReplica()
}

// beginAbsence takes a node away in some way, and returns the step that brings it back.
func (p *planner) beginAbsence() step {
	index := p.IntN(p.nodes)
	switch p.IntN(5) {
	case 0:
		p.add(pauseNode(index))
		return resumeNode(index)
	case 1, 2:
		p.add(killNode(index))
	default:
		p.add(stopNode(index))
	}
	return startNode(index)
}

func outage(p *planner) {
	end := p.beginOutage()
	p.waitUpTo(4 * time.Second)
	p.add(end)
}

func outageWithRestarts(p *planner) {
	endOutage := p.beginOutage()
	p.waitUpTo(2 * time.Second)
	p.add(p.beginAbsence())
	p.waitUpTo(2 * time.Second)
	ends := []step{endOutage, p.beginAbsence()}
	for _, i := range p.Perm(len(ends)) {
		p.add(ends[i])
		p.waitUpTo(time.Second)
	}
}

func outageWithEdit(p *planner) {
	end := p.beginOutage()
	p.waitUpTo(time.Second)
	p.add(apply(p.anyEdit()), converge())
	p.waitUpTo(2 * time.Second)
	p.add(end)
}

func dataLoss(p *planner) {
	if p.IntN(2) == 0 {
		p.add(flushStore())
		return
	}
	p.add(p.beginLossyOutage())
}

func dataLossWithNodeAway(p *planner) {
	end := p.beginAbsence()
	dataLoss(p)
	p.waitUpTo(4 * time.Second)
	p.add(end)
}

func nodeAway(p *planner) {
	end := p.beginAbsence()
	p.waitUpTo(3 * time.Second)
	p.add(end)
}

func disconnection(p *planner) { p.add(disconnectStore()) }

func rollout(p *planner) {
	p.add(pick(p.Rand, apply, rollOut)(p.anyEdit()), converge())
	if p.IntN(2) == 0 {
		p.waitUpTo(2 * time.Second)
		p.add(rollBack(), converge())
	}
}

// editAndKill kills the control plane as soon as it has acknowledged a change.
func editAndKill(p *planner) {
	p.add(apply(p.anyEdit()), killNode(0))
	p.waitUpTo(2 * time.Second)
	p.add(startNode(0), readVersion(), converge())
}
