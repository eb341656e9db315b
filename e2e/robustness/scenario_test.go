package robustness

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/e2e/robustness/model"
)

// scenario is one run: a fleet, its load, and the schedule that disturbs it.
type scenario struct {
	name      string
	seed      uint64
	topology  topology
	workloads []workload
	plan      func(*planner)
	// gateway starts some upstreams, and returns the file of a gateway that every node runs. It may be nil.
	gateway func(*fleet) string
	// replay has the flags of `go test` that run it again.
	replay string
	// catches has the rules that a binary breaks if it has the scenario's past fault.
	catches []model.Rule
}

// seeded takes everything from the seed. Only odd seeds have gateways, which make a run much heavier.
func seeded(seed uint64) scenario {
	topologies := []topology{alone, withControlPlane, withFiles}
	s := scenario{
		name: fmt.Sprint("seed-", seed), seed: seed, replay: fmt.Sprint("-run 'TestSeed$' -seed ", seed),
		topology: topologies[seed%uint64(len(topologies))], workloads: everyWorkload,
		plan: func(p *planner) { p.addEpisodes(3, everyEpisode) },
	}
	if seed%2 == 1 {
		s.gateway = queueAndModels
		s.workloads = slices.Concat(everyWorkload, gatewayWorkloads)
		s.plan = func(p *planner) {
			p.addEpisodes(3, withBackendFaults(seed, everyEpisode))
			p.add(untilJobDone(), untilModelDenied())
		}
	}
	return s
}

func (s scenario) run(t *testing.T) {
	p := newPlan(s)
	f := startFleet(t, s, p.editions)
	stop := f.load(s.workloads)
	f.follow(steady(warmUp))
	f.follow(p.steps...)
	f.follow(converge(), steady(recovery))
	stop()
	f.conclude()
}

// conclude reads every budget once more, lets the queues drain, stops the fleet, and judges the history.
func (f *fleet) conclude() {
	f.readBudgets()
	if f.backend != nil {
		f.drainQueues()
	}
	f.collectEvents()
	f.stopProbes()
	for _, n := range f.nodes {
		n.stop()
	}
	report := model.Check(f.recorder.history())
	f.t.Logf("tested: %v", report.Tested)
	if *wantCaught {
		for _, rule := range f.scenario.catches {
			if !slices.Contains(report.Broken(), rule) {
				f.t.Errorf("no violation of %s was found", rule)
			}
		}
		f.t.Log("caught:\n" + summarize(report))
	} else if len(report.Violations) > 0 {
		f.t.Error("the history breaks the guarantees:\n" + summarize(report))
	}
}

// summarize has the first few violations of each rule.
func summarize(report *model.Report) string {
	const shown = 3
	var text strings.Builder
	counts := map[model.Rule]int{}
	for _, violation := range report.Violations {
		counts[violation.Rule]++
		if counts[violation.Rule] <= shown {
			fmt.Fprintln(&text, violation)
		}
	}
	fmt.Fprint(&text, "in all: ", counts)
	return text.String()
}

// keepIfFailed leaves the history, the schedule, the logs and the data dirs of a failed run.
func (f *fleet) keepIfFailed() {
	if !f.t.Failed() {
		f.must(os.RemoveAll(f.dir))
		return
	}
	f.must(f.recorder.history().Save(filepath.Join(f.dir, "history.jsonl")))
	f.write("schedule.txt", strings.Join(f.journal, "\n")+"\n")
	for _, n := range f.nodes {
		f.write(n.name+".log", n.output())
	}
	if f.store != nil {
		f.write("redis.log", f.store.output())
	}
	replay := "go test -C e2e ./robustness " + f.scenario.replay
	if *binary != "" {
		replay += " -weir " + *binary
	}
	f.t.Logf("seed %d failed after these steps:\n%s\nthe history and the logs are in %s\nreplay: %s",
		f.scenario.seed, strings.Join(f.journal, "\n"), f.dir, replay)
}

func longestRun() time.Duration { return 3*time.Minute + *soakFor*2 }

// avoidMonthEnd waits for the next month if this one would end within the run, and its budgets with it.
func avoidMonthEnd() {
	now := time.Now().UTC()
	left := time.Date(now.Year(), now.Month()+1, 1, 0, 0, 0, 0, time.UTC).Sub(now)
	if left < longestRun() {
		time.Sleep(left)
	}
}
