// Package model checks a recorded history against docs/internals/guarantees.md. It is written from the manual
// and imports nothing of the product, so that it cannot share the product's mistakes.
//
// The model assumes nothing about speed. A call took effect at some moment between its start and its
// end, and a violation is reported only if no choice of those moments explains the history. Where a
// guarantee gives a node some seconds, they are counted only while the node's probes show that it
// ran. A slow machine thus makes the model more lenient, and never wrong.
//
// model.go lists the checks, and timeline.go and spans.go work out when each process was running.
// ledger.go bounds what a budget's counter can hold. Each other file has the checks for one subject.
package model

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
)

// Rule is the name of a guarantee that the model checks.
type Rule string

// The rules. docs/internals/development.md states each.
const (
	ValidAnswer    Rule = "valid-answer"
	Exact          Rule = "exact"
	NoOvercharge   Rule = "no-overcharge"
	SurvivesLoss   Rule = "survives-loss"
	SurvivesEdit   Rule = "survives-edit"
	LossReported   Rule = "loss-reported"
	OutageBudget   Rule = "outage-budget"
	ChargedBack    Rule = "charged-back"
	EmergencyShare Rule = "emergency-share"
	NoBurst        Rule = "no-burst"
	RetryAfter     Rule = "retry-after"
	SaysDegraded   Rule = "says-degraded"
	OneVersion     Rule = "one-version"
	DurablePolicy  Rule = "durable-policy"
	NoJobLost      Rule = "no-job-lost"
	ModelBudget    Rule = "model-budget"
)

// Violation is a part of a history that a guarantee rules out.
type Violation struct {
	Rule Rule
	At   time.Duration
	Text string
}

// String returns the rule, the time and the description on one line.
func (v Violation) String() string {
	return fmt.Sprintf("%s at %.3fs: %s", v.Rule, v.At.Seconds(), v.Text)
}

// Report is the result of checking a history.
type Report struct {
	// Violations are in order of time.
	Violations []Violation
	// Tested counts how often each rule had something to judge.
	Tested map[Rule]int
}

// Broken returns the rules that were violated, each once, in alphabetical order.
func (r *Report) Broken() []Rule {
	var rules []Rule
	for _, v := range r.Violations {
		rules = append(rules, v.Rule)
	}
	slices.Sort(rules)
	return slices.Compact(rules)
}

// historyChecks judge the history as a whole.
var historyChecks = []func(*checker){
	checkAnswers, checkDegraded, checkVersions, checkDurablePolicy, checkLossReported, checkJobs,
}

// counterChecks judge the calls of one counter, by the kind of its limit.
var counterChecks = map[history.LimitKind][]func(*checker, *counter){
	history.Budget:      {checkBudget},
	history.Bucket:      {checkBucketRate, checkBucketDenials, checkEmergencyShares, checkRecovery, checkRetryAfter},
	history.Quota:       {checkQuota},
	history.Permits:     {checkPermits},
	history.ModelBudget: {checkModelBudget},
}

// Check checks a history against every rule, and returns what it found. It does not change the
// history.
func Check(h *history.History) *Report {
	c := newChecker(h)
	for _, check := range historyChecks {
		check(c)
	}
	for _, k := range c.counters {
		for _, check := range counterChecks[k.limit.Kind] {
			check(c, k)
		}
	}
	slices.SortStableFunc(c.report.Violations, func(a, b Violation) int { return cmp.Compare(a.At, b.At) })
	return &c.report
}

// counter groups the calls for one key of one limit, in order of their start.
type counter struct {
	name  string
	limit history.Limit
	calls []*history.Call
}

// checker is a history with the indexes that the checks share.
type checker struct {
	*timeline
	setup history.Setup
	// recorded and calls list the same calls: recorded in the history's order, and calls in order
	// of their start.
	recorded []history.Call
	calls    []*history.Call
	events   []history.Event
	counters []*counter
	report   Report
}

func newChecker(h *history.History) *checker {
	c := &checker{setup: h.Setup, recorded: h.Calls, events: h.Events, report: Report{Tested: map[Rule]int{}}}
	for i := range h.Calls {
		c.calls = append(c.calls, &h.Calls[i])
	}
	slices.SortStableFunc(c.calls, func(a, b *history.Call) int { return cmp.Compare(a.Start, b.Start) })
	c.timeline = newTimeline(len(h.Setup.Sources), c.calls, h.Faults)

	counters := map[string]*counter{}
	for _, call := range c.calls {
		limit, ok := h.Setup.Limits[call.Limit]
		if !ok || call.Outcome == history.NoEffect {
			continue
		}
		name := call.Limit + "/" + call.Key
		if counters[name] == nil {
			counters[name] = &counter{name: name, limit: limit}
		}
		counters[name].calls = append(counters[name].calls, call)
	}
	for _, name := range slices.Sorted(maps.Keys(counters)) {
		c.counters = append(c.counters, counters[name])
	}
	return c
}

// expect counts one test of the rule, and records a violation at the given time if holds is false.
// It returns holds.
func (c *checker) expect(rule Rule, holds bool, at time.Duration, format string, args ...any) bool {
	c.report.Tested[rule]++
	if !holds {
		c.report.Violations = append(c.report.Violations, Violation{rule, at, fmt.Sprintf(format, args...)})
	}
	return holds
}

// where returns the calls that meet the condition.
func where(calls []*history.Call, condition func(*history.Call) bool) []*history.Call {
	var found []*history.Call
	for _, call := range calls {
		if condition(call) {
			found = append(found, call)
		}
	}
	return found
}

func isAdmission(call *history.Call) bool {
	return call.Op == history.Check && call.Outcome == history.OK
}

// isDecision reports whether the call asked the limiter for a decision and got one.
func isDecision(call *history.Call) bool {
	return call.Answered() && (call.Op == history.Check || call.Op == history.Peek || call.Op == history.Probe)
}
