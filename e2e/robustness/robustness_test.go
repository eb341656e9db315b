package robustness

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
	"github.com/weirhq/weir/e2e/robustness/model"
)

// pastFaults are the faults that a release had, each with the shortest schedule that shows it.
var pastFaults = []scenario{
	{
		name: "lost-data", topology: withControlPlane, workloads: []workload{spenders, spentBudget},
		catches: []model.Rule{model.SurvivesLoss, model.LossReported},
		plan: func(p *planner) {
			p.add(flushStore(), steady(recovery), killStore(losingData), wait(time.Second), startStore())
		},
	},
	{
		name: "lagging-replica", topology: withFiles, workloads: []workload{spenders, trickle, resets},
		catches: []model.Rule{model.SurvivesLoss, model.LossReported},
		plan: func(p *planner) {
			p.add(lagReplica(), steady(recovery), killPrimary(), wait(time.Second), promoteReplica())
		},
	},
	{
		name: "restarts-in-outage", topology: withControlPlane, workloads: []workload{spentBudget, trickle, hourly},
		catches: []model.Rule{model.OutageBudget, model.ChargedBack, model.EmergencyShare},
		plan: func(p *planner) {
			p.add(killStore(keepingData), wait(2*time.Second))
			p.add(stopNode(1), startNode(1), wait(time.Second), stopNode(2), startNode(2), wait(time.Second), startStore())
		},
	},
	{
		name: "large-costs-in-outage", topology: withFiles, workloads: []workload{stampede, hourly},
		catches: []model.Rule{model.OutageBudget, model.RetryAfter},
		plan: func(p *planner) {
			p.add(pauseStore(), wait(3*time.Second), resumeStore())
		},
	},
	{
		name: "burst-at-recovery", topology: withFiles, workloads: []workload{flood},
		catches: []model.Rule{model.NoBurst},
		plan: func(p *planner) {
			p.add(killStore(losingData), wait(3*time.Second), startStore())
		},
	},
	{
		name: "edited-budget", topology: withControlPlane, workloads: []workload{spenders, spentBudget},
		catches: []model.Rule{model.SurvivesEdit},
		plan: func(p *planner) {
			p.add(apply(p.edit(changeDecimals)), converge(), wait(time.Second), apply(p.edit(changeTimezone)), converge())
		},
	},
	{
		name: "refused-jobs", topology: alone, gateway: queueAndModels, workloads: []workload{orders},
		catches: []model.Rule{model.NoJobLost},
		plan: func(p *planner) {
			p.add(untilJobDone(), refuseJobs(http.StatusUnauthorized), steady(3*time.Second))
			p.add(refuseJobs(http.StatusNotFound), steady(time.Second), takeJobs())
		},
	},
	{
		name: "renamed-route", topology: alone, gateway: queueAndModels, workloads: []workload{orders},
		catches: []model.Rule{model.NoJobLost},
		plan: func(p *planner) {
			p.add(untilJobDone(), refuseJobs(http.StatusServiceUnavailable), steady(time.Second))
			p.add(renameRoute(), untilRenamed(), stopNode(0), takeJobs(), startNode(0))
		},
	},
	{
		name: "uncapped-calls", topology: alone, gateway: queueAndModels, workloads: []workload{chats(uncappedChat)},
		catches: []model.Rule{model.ModelBudget},
		plan:    func(p *planner) { p.add(untilModelDenied()) },
	},
	{
		name: "abandoned-calls", topology: alone, gateway: queueAndModels, workloads: []workload{chats(abandonedChat)},
		catches: []model.Rule{model.ModelBudget},
		plan:    func(p *planner) { p.add(untilBilled(modelBudgetSize / 2)) },
	},
}

// TestPastFaults is the first half of the short run. The scenarios with a gateway run after the
// others, since all at once would be too much for a small machine.
func TestPastFaults(t *testing.T) {
	var plain, withGateway []scenario
	for _, s := range pastFaults {
		s.seed = 1
		s.replay = fmt.Sprintf("-run TestPastFaults/%s", s.name)
		if s.gateway == nil {
			plain = append(plain, s)
		} else {
			withGateway = append(withGateway, s)
		}
	}
	runTogether(t, plain...)
	runTogether(t, withGateway...)
}

// TestFixedSeeds is the second half of the short run. Its seeds cover each topology, and each way to
// lose a node or data.
func TestFixedSeeds(t *testing.T) {
	runTogether(t, seeded(16), seeded(21), seeded(22), seeded(23))
}

func TestSeed(t *testing.T) {
	if *seed == 0 {
		t.Skip("it replays the seed that -seed gives")
	}
	runTogether(t, seeded(*seed))
}

func TestLong(t *testing.T) {
	if *longFor == 0 {
		t.Skip("it is long: run make robustness")
	}
	next := cmp.Or(*seed, uint64(time.Now().Unix()))
	for end := time.Now().Add(*longFor); time.Now().Before(end); next += 3 {
		runTogether(t, seeded(next), seeded(next+1), seeded(next+2))
	}
}

func TestHistory(t *testing.T) {
	if *historyFile == "" {
		t.Skip("it checks the file that -history gives")
	}
	h, err := history.Load(*historyFile)
	if err != nil {
		t.Fatal(err)
	}
	for _, violation := range model.Check(h).Violations {
		t.Error(violation)
	}
}

func TestSeedFixesTheSchedule(t *testing.T) {
	names := func(seed uint64) []string {
		var names []string
		for _, s := range newPlan(seeded(seed)).steps {
			names = append(names, s.name)
		}
		return names
	}
	first := names(7)
	if again := names(7); !slices.Equal(first, again) {
		t.Errorf("one seed gave %q, and then %q", first, again)
	}
	if other := names(10); slices.Equal(first, other) {
		t.Errorf("two seeds gave %q", first)
	}
}

// runTogether runs the scenarios at once. They mostly wait, so -parallel need not hold them back.
func runTogether(t *testing.T, scenarios ...scenario) {
	var all sync.WaitGroup
	for _, s := range scenarios {
		all.Go(func() { t.Run(s.name, s.run) })
	}
	all.Wait()
}
