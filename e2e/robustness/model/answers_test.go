package model

import (
	"testing"

	"github.com/weirhq/weir/e2e/robustness/history"
)

func TestAnswers(t *testing.T) {
	checkTales(t, []tale{
		{"an answer is malformed", ValidAnswer, func(s *story) {
			s.peek(1, 0).Outcome = history.Invalid
		}},
		{"an answer in an outage is not marked", SaysDegraded, func(s *story) {
			s.outage(5, 10)
			s.peek(6, 1000)
		}},
		{"an exact answer overlaps the return", "", func(s *story) {
			s.outage(5, 10)
			s.peek(9, 1000).End = seconds(10.1)
		}},
		{"an answer is degraded with no fault", Exact, func(s *story) {
			s.peek(20, 0).Degraded = true
		}},
		{"an answer is degraded in the ramp", "", func(s *story) {
			s.outage(5, 19)
			s.peek(20, 0).Degraded = true
		}},
		{"a key that presses stays paced after the ramp", "", func(s *story) {
			s.outage(5, 10)
			for at := 11.0; at < 20; at++ {
				s.take(at, 0, "flooded", 1, false)
			}
			s.deny(20, 0, "flooded", 0.05, true)
		}},
		{"a key that has eased off is still paced", Exact, func(s *story) {
			s.outage(5, 10)
			s.take(11, 0, "flooded", 1, false)
			s.deny(20, 0, "flooded", 0.05, true)
		}},
		{"an answer is degraded after a stall", "", func(s *story) {
			s.stalls.add(span{seconds(18), seconds(19)})
			s.peek(20, 0).Degraded = true
		}},
	})
}

func TestPolicy(t *testing.T) {
	checkTales(t, []tale{
		{"two editions decide a call", OneVersion, func(s *story) {
			s.peek(1, 1000).Editions = []int{0, 1}
		}},
		{"a version means two editions", OneVersion, func(s *story) {
			s.peek(1, 1000).Version = 2
			call := s.peek(2, 1000)
			call.Version = 2
			call.Editions = []int{1}
		}},
		{"nodes with files number their own versions", "", func(s *story) {
			s.Setup.Sources = []int{0, 1, 2}
			s.peek(1, 1000).Version = 2
			call := s.spend(2, 0, 1, 999)
			call.Version = 2
			call.Editions = []int{1}
		}},
		{"a change survives a kill", "", func(s *story) {
			s.call(1, 0, history.Enforce, "").Version = 2
			s.fault(history.NodeKilled, 0, 2, 3)
			s.call(4, 0, history.ReadVersion, "").Version = 2
		}},
		{"a change is lost in a kill", DurablePolicy, func(s *story) {
			s.call(1, 0, history.Enforce, "").Version = 2
			s.fault(history.NodeKilled, 0, 2, 3)
			s.call(4, 0, history.ReadVersion, "").Version = 1
		}},
		{"a later change had no answer", "", func(s *story) {
			s.call(1, 0, history.Enforce, "").Version = 2
			s.call(2, 0, history.Enforce, "").Outcome = history.Unknown
			s.call(4, 0, history.ReadVersion, "").Version = 3
		}},
	})
}
