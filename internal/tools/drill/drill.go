// Package drill runs a policy through bad days, on servers of its own, and
// compares the answers with those of a limiter that never fails.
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

// maxLimits are drilled at once, so that the drill does not overload its own nodes.
const maxLimits = 12

// Options configure a drill.
type Options struct {
	Policy *policy.Policy
	// Source is what Policy was read from.
	Source []byte
	// Limits names those to drill. Empty means all.
	Limits       []string
	Nodes        int
	StoreTimeout time.Duration
	// RedisServer is the program to run.
	RedisServer string
	// Strict turns each warning into a failure.
	Strict bool
	// OnScenario hears of each one as it ends.
	OnScenario func(Scenario)
}

// script is what happens to the store, or to the policy, while the traffic runs.
type script struct {
	name string
	// Things go wrong at from, and are put right at until.
	from, until, ends time.Duration
	fault             fault
	// apart keeps the limits' surges from coming at one instant.
	apart time.Duration
	// surge sends several allowances at once. neighbour adds a quiet caller beside a flooding tenant.
	surge, neighbour bool
}

type fault uint8

const (
	noFault fault = iota
	silence
	emptyRestart
	badVersion
)

func scripts(timeout time.Duration) []script {
	const s = time.Second
	outage := max(2*s, 3*timeout)
	return []script{
		{name: "burst", ends: s, apart: s / 4, surge: true},
		{name: "outage", fault: silence, until: outage, ends: outage + 2*s},
		{name: "empty_store", fault: emptyRestart, from: 3 * s / 2, until: 2 * s, ends: 4 * s},
		{name: "hot_tenant", ends: 4 * s, neighbour: true},
		{name: "rollback", fault: badVersion, from: s, until: 3 * s / 2, ends: 5 * s / 2},
	}
}

// Run gives an error only if the drill could not be held.
func Run(ctx context.Context, o Options) (Report, error) {
	o.Policy = o.Policy.WithoutLookup()
	report := Report{Verdict: Pass, Nodes: o.Nodes, Skipped: []Skipped{}}
	limits, err := o.choose(&report)
	if err != nil {
		return report, err
	}
	for _, s := range scripts(o.StoreTimeout) {
		scenario, err := o.play(ctx, s, limits)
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

func (o *Options) warning() Verdict {
	if o.Strict {
		return Fail
	}
	return Warn
}

func (o *Options) choose(report *Report) (chosen []*policy.Limit, err error) {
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
			report.Verdict = o.warning()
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

// play gives each limit nodes and a namespace of its own, on one new Redis.
func (o *Options) play(ctx context.Context, s script, limits []*policy.Limit) (scenario Scenario, err error) {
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
	if s.fault == silence {
		server.gate.Cut()
	}
	start := time.Now()
	for i, r := range runs {
		sending.Go(func() { r.send(ctx, start.Add(time.Duration(i)*s.apart)) })
	}
	sleepUntil(ctx, start.Add(s.from))
	if s.fault == emptyRestart {
		server.kill()
	} else if s.fault == badVersion {
		err = versions.play(ctx, s.until-s.from)
	}
	sleepUntil(ctx, start.Add(s.until))
	server.gate.Mend()
	var emptied int64
	if s.fault == emptyRestart {
		emptied, err = time.Now().UnixMicro(), server.launch(ctx)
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

func sleepUntil(ctx context.Context, instant time.Time) (awake bool) {
	return sleep.For(ctx, time.Until(instant)) == nil
}
