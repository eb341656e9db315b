package model

import (
	"slices"
	"testing"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
)

// story is a made-up history, with times in seconds. It has three nodes, and a budget
// of 1000 that edition 2 raises to 2000. Probes are filled in for a minute, to fit its faults.
type story struct {
	history.History
	calls []*history.Call
	// stalls are when the machine was too slow to answer probes.
	stalls spans
}

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

func newStory() *story {
	return &story{History: history.History{Setup: history.Setup{
		Sources: []int{0, 0, 0}, StoreTimeout: 500 * time.Millisecond, Ramp: 2 * time.Second,
		Editions: []history.Edition{{Budget: 1000, Decimals: 2}, {Budget: 1000, Decimals: 6}, {Budget: 2000, Decimals: 2}},
		Limits: map[string]history.Limit{
			"budget":  {Kind: history.Budget},
			"hourly":  {Kind: history.Bucket, Size: 12, PerSecond: 12.0 / 3600},
			"flooded": {Kind: history.Bucket, Size: 60, PerSecond: 10},
			"quota":   {Kind: history.Quota, Size: 2},
			"permits": {Kind: history.Permits, Size: 1},
			"tokens":  {Kind: history.ModelBudget, Size: 1000},
		},
	}}}
}

// call adds one that succeeds in 5 ms. The caller may change it.
func (s *story) call(at float64, node int, op history.Op, limit string) *history.Call {
	call := &history.Call{ID: len(s.calls) + 1, Op: op, Node: node, Limit: limit, Start: seconds(at), End: seconds(at + 0.005), Outcome: history.OK}
	if op == history.Check || op == history.Peek {
		call.Editions = []int{0}
	}
	s.calls = append(s.calls, call)
	return call
}

func (s *story) spend(at float64, node int, cost, remaining float64) *history.Call {
	call := s.call(at, node, history.Check, "budget")
	call.Cost = cost
	call.Remaining = remaining
	return call
}

func (s *story) spendDegraded(at float64, node int, cost float64) *history.Call {
	call := s.spend(at, node, cost, 0)
	call.Degraded = true
	return call
}

func (s *story) peek(at, remaining float64) *history.Call {
	call := s.call(at, 2, history.Peek, "budget")
	call.Remaining = remaining
	return call
}

func (s *story) refund(at float64, node int, check *history.Call, amount float64) {
	call := s.call(at, node, history.Finish, check.Limit)
	call.CheckID = check.ID
	call.Cost = amount
}

func (s *story) reset(at float64) *history.Call { return s.call(at, 0, history.Reset, "budget") }

// take adds admissions, 10 ms apart.
func (s *story) take(at float64, node int, limit string, count int, degraded bool) {
	for i := range count {
		s.call(at+float64(i)/100, node, history.Check, limit).Degraded = degraded
	}
}

func (s *story) deny(at float64, node int, limit string, retryAfter float64, degraded bool) {
	call := s.call(at, node, history.Check, limit)
	call.Outcome = history.Denied
	call.RetryAfter = seconds(retryAfter)
	call.Degraded = degraded
}

func (s *story) fault(kind history.FaultKind, node int, from, to float64) {
	s.Faults = append(s.Faults, history.Fault{Kind: kind, Node: node, Start: seconds(from), Applied: seconds(from), Healing: seconds(to), End: seconds(to)})
}

// pauseOthers leaves node 0 as the only one that can know of a charge.
func (s *story) pauseOthers(to float64) {
	const from = 0.5
	s.fault(history.NodePaused, 1, from, to)
	s.fault(history.NodePaused, 2, from, to)
}

func (s *story) outage(from, to float64) { s.fault(history.StoreKilled, 0, from, to) }

// flush is a loss that was logged and audited.
func (s *story) flush(at float64) {
	s.fault(history.StoreFlushed, 0, at, at)
	s.Faults[len(s.Faults)-1].Loses = true
	for _, audited := range []bool{false, true} {
		s.Events = append(s.Events, history.Event{Name: "store_lost_data", Time: seconds(at + 0.1), Audited: audited})
	}
}

func (s *story) addProbes() {
	for node := range s.Setup.Sources {
		for tick := range 600 {
			at := float64(tick)/10 + 0.02
			if s.stalls.covers(seconds(at), seconds(at)) {
				continue
			}
			probe := s.call(at, node, history.Probe, "probe")
			for _, f := range s.Faults {
				switch {
				case probe.Start < f.Start || probe.Start > f.End:
				case !f.OnNode():
					probe.Degraded = true
				case f.Node == node:
					probe.Outcome = history.NoEffect
				}
			}
		}
	}
}

// tale is a story, and the rule that it breaks, if any.
type tale struct {
	name   string
	breaks Rule
	write  func(*story)
}

func checkTales(t *testing.T, tales []tale) {
	for _, tale := range tales {
		t.Run(tale.name, func(t *testing.T) {
			s := newStory()
			tale.write(s)
			s.addProbes()
			for _, call := range s.calls {
				s.Calls = append(s.Calls, *call)
			}
			var want []Rule
			if tale.breaks != "" {
				want = []Rule{tale.breaks}
			}
			if report := Check(&s.History); !slices.Equal(report.Broken(), want) {
				t.Errorf("got %v, want %v", report.Violations, want)
			}
		})
	}
}
