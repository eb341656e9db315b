// Package drill implements `weir drill`, which tests a policy under floods and failures. It starts
// its own nodes and Redis, and compares their decisions with those of a reference limiter that
// never fails.
//
// drill.go runs the scenarios, on the servers in fleet.go, redis.go and rollback.go. traffic.go
// makes up the requests, and run.go sends them. verdict.go judges the results against bounds.go,
// and report.go prints them.
package drill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/limit/policy"
)

// maxLimits is the most limits in one drill, so that the drill does not overload its own nodes.
const maxLimits = 12

// Options configure a drill.
type Options struct {
	Policy *policy.Policy
	// Source is the text from which Policy was parsed.
	Source []byte
	// Limits names the limits to drill. If it is empty, all are drilled.
	Limits []string
	// Nodes is how many nodes to start for each limit.
	Nodes        int
	StoreTimeout time.Duration
	// RedisServer is the name or path of the Redis server program.
	RedisServer string
	// Strict turns each warning into a failure.
	Strict bool
	// OnScenario is called with the result of each scenario as it ends. It must not be nil.
	OnScenario func(Scenario)
}

// script describes one scenario: its traffic, and the fault that is injected meanwhile.
type script struct {
	name string
	// faultStart, faultEnd and duration are measured from the start of the traffic.
	faultStart, faultEnd, duration time.Duration
	fault                          fault
	// stagger is the delay between the starts of the limits' traffic, so that their bursts do not
	// coincide.
	stagger time.Duration
	// burst starts the traffic with a burst of several times the limit's capacity.
	burst bool
	// neighbour adds a quiet caller beside the flooding tenant.
	neighbour bool
}

// fault is the failure that a scenario injects.
type fault uint8

const (
	noFault fault = iota
	// partition cuts the network between the nodes and Redis.
	partition
	// emptyRestart kills Redis, and starts it again without its data.
	emptyRestart
	// badVersion enforces a policy that denies everything, and then rolls it back.
	badVersion
)

// scripts returns the scenarios for nodes with the given store timeout.
func scripts(timeout time.Duration) []script {
	const s = time.Second
	outage := max(2*s, 3*timeout)
	return []script{
		{name: "burst", duration: s, stagger: s / 4, burst: true},
		{name: "outage", fault: partition, faultEnd: outage, duration: outage + 2*s},
		{name: "empty_store", fault: emptyRestart, faultStart: 3 * s / 2, faultEnd: 2 * s, duration: 4 * s},
		{name: "hot_tenant", duration: 4 * s, neighbour: true},
		{name: "rollback", fault: badVersion, faultStart: s, faultEnd: 3 * s / 2, duration: 5 * s / 2},
	}
}

// Run plays every scenario in real time, and blocks until all are done. A policy that fails the
// drill is reported in the Report's verdict. An error means that the drill itself could not run.
func Run(ctx context.Context, o Options) (Report, error) {
	o.Policy = o.Policy.WithoutLookup()
	report := Report{Verdict: Pass, Nodes: o.Nodes, Skipped: []Skipped{}}
	limits, err := o.chooseLimits(&report)
	if err != nil {
		return report, err
	}
	for _, s := range scripts(o.StoreTimeout) {
		scenario, err := o.runScenario(ctx, s, limits)
		err = cmp.Or(ctx.Err(), err)
		if err != nil {
			return report, fmt.Errorf("the drill stopped at %s: %w", s.name, err)
		}
		report.Scenarios = append(report.Scenarios, scenario)
		report.Verdict = max(report.Verdict, scenario.Verdict)
		o.OnScenario(scenario)
	}
	return report, nil
}

// warningVerdict returns the verdict that a warning leads to.
func (o *Options) warningVerdict() Verdict {
	if o.Strict {
		return Fail
	}
	return Warn
}

// chooseLimits returns the limits to drill, and lists the skipped limits in report. It fails if a
// requested limit is unknown, or if no limit can be drilled.
func (o *Options) chooseLimits(report *Report) (chosen []*policy.Limit, err error) {
	all := o.Policy.AllLimits()
	for _, name := range o.Limits {
		if !slices.ContainsFunc(all, func(l *policy.Limit) bool { return l.Name == name }) {
			return nil, fmt.Errorf("the policy has no limit named %.64q", name)
		}
	}
	var reasons error
	for _, l := range all {
		if len(o.Limits) > 0 && !slices.Contains(o.Limits, l.Name) || len(o.Limits) == 0 && l.IsImplied() {
			continue
		}
		var why error
		if len(chosen) == maxLimits {
			report.Verdict = o.warningVerdict()
			why = fmt.Errorf("%d limits are drilled at a time; choose them with --limit", maxLimits)
		} else {
			_, why = planTraffic(o.Policy, l, script{})
			if why == nil {
				chosen = append(chosen, l)
				continue
			}
		}
		report.Skipped = append(report.Skipped, Skipped{l.Name, why.Error()})
		reasons = errors.Join(reasons, fmt.Errorf("%s: %w", policy.Printable(l.Name), why))
	}
	if len(chosen) == 0 {
		return nil, errors.Join(errors.New("the policy has no limit to drill"), reasons)
	}
	return chosen, nil
}

// runScenario plays one script on a new Redis, and judges the results. Each limit gets its own
// nodes and its own namespace.
func (o *Options) runScenario(ctx context.Context, s script, limits []*policy.Limit) (scenario Scenario, err error) {
	server, err := startRedis(ctx, o.RedisServer)
	if err != nil {
		return scenario, err
	}
	defer server.close()
	var versions *rollback
	if s.fault == badVersion {
		versions, err = startRollback(ctx, o.Source)
		if err != nil {
			return scenario, err
		}
		defer versions.close()
	}
	runs := make([]*run, len(limits))
	for i, l := range limits {
		r := &run{script: s, Options: o, fleet: &fleet{versions: versions}}
		defer r.fleet.close()
		r.traffic, err = planTraffic(o.Policy, l, s)
		if err == nil {
			err = r.fleet.start(ctx, o, server.url(), fmt.Sprint("drill-", i))
		}
		runs[i] = r
		if err != nil {
			return scenario, err
		}
	}

	var sending sync.WaitGroup
	if s.fault == partition {
		server.proxy.Cut()
	}
	start := time.Now()
	for i, r := range runs {
		sending.Go(func() { r.send(ctx, start.Add(time.Duration(i)*s.stagger)) })
	}
	sleepUntil(ctx, start.Add(s.faultStart))
	switch s.fault {
	case emptyRestart:
		server.kill()
	case badVersion:
		err = versions.play(ctx, s.faultEnd-s.faultStart)
	}
	sleepUntil(ctx, start.Add(s.faultEnd))
	server.proxy.Heal()
	var emptied int64
	if s.fault == emptyRestart {
		emptied = time.Now().UnixMicro()
		err = server.launch(ctx)
	}
	sending.Wait()
	if err != nil {
		return scenario, err
	}

	scenario = Scenario{Name: s.name, Verdict: Pass}
	for _, r := range runs {
		result := r.judge(ctx, emptied)
		scenario.Limits = append(scenario.Limits, result)
		scenario.Verdict = max(scenario.Verdict, result.Verdict)
	}
	return scenario, nil
}

// sleepUntil blocks until the instant, and returns false if ctx ended first.
func sleepUntil(ctx context.Context, instant time.Time) (awake bool) {
	return sleep.For(ctx, time.Until(instant)) == nil
}
