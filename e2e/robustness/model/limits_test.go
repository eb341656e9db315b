package model

import (
	"testing"

	"github.com/weirhq/weir/e2e/robustness/history"
)

func TestBucket(t *testing.T) {
	checkTales(t, []tale{
		{"it gives its burst", "", func(s *story) {
			s.take(1, 0, "hourly", 12, false)
			s.deny(2, 0, "hourly", 299, false)
		}},
		{"it gives more", Exact, func(s *story) {
			s.take(1, 0, "hourly", 13, false)
		}},
		{"it denies early", Exact, func(s *story) {
			s.take(1, 0, "hourly", 11, false)
			s.deny(2, 0, "hourly", 299, false)
		}},
		{"it refills", "", func(s *story) {
			s.take(1, 0, "flooded", 60, false)
			s.take(4, 0, "flooded", 30, false)
		}},
		{"a loss fills it", "", func(s *story) {
			s.take(1, 0, "hourly", 12, false)
			s.flush(5)
			s.take(6, 0, "hourly", 12, false)
		}},
		{"each node gives its share", "", func(s *story) {
			s.outage(5, 10)
			s.take(6, 0, "hourly", 4, true)
			s.take(6, 1, "hourly", 4, true)
		}},
		{"an orderly restart gives another", EmergencyShare, func(s *story) {
			s.outage(5, 10)
			s.take(6, 0, "hourly", 4, true)
			s.fault(history.NodeStopped, 0, 7, 8)
			s.take(9, 0, "hourly", 1, true)
		}},
		{"a kill gives another", "", func(s *story) {
			s.outage(5, 10)
			s.take(6, 0, "hourly", 4, true)
			s.fault(history.NodeKilled, 0, 7, 8)
			s.take(9, 0, "hourly", 4, true)
		}},
		{"a smaller fleet has larger shares", "", func(s *story) {
			s.fault(history.NodeKilled, 2, 1, 30)
			s.outage(15, 20)
			s.take(16, 0, "hourly", 6, true)
		}},
		{"an outage keeps the wait", "", func(s *story) {
			s.take(1, 0, "hourly", 12, false)
			s.deny(2, 0, "hourly", 299, false)
			s.outage(5, 10)
			s.deny(9, 0, "hourly", 292, true)
		}},
		{"an outage starts the wait afresh", RetryAfter, func(s *story) {
			s.take(1, 0, "hourly", 12, false)
			s.deny(2, 0, "hourly", 299, false)
			s.outage(5, 10)
			s.deny(9, 0, "hourly", 299, true)
		}},
		{"an outage triples the wait", RetryAfter, func(s *story) {
			s.outage(5, 10)
			s.deny(9, 0, "hourly", 900, true)
		}},
	})
}

func TestRecovery(t *testing.T) {
	// flood asks 50 times a second through an outage that ends at 10 s. After that it gets the
	// rate, and everything for 0.8 s from burstAt.
	flood := func(s *story, burstAt float64) {
		s.outage(5, 10)
		for i := range 400 {
			at := 8.001 + float64(i)/50
			if i%5 == 0 || burstAt <= at && at < burstAt+0.8 {
				s.take(at, i%3, "flooded", 1, at < 10)
			} else {
				s.deny(at, i%3, "flooded", 0.1, at < 12)
			}
		}
	}
	// floodThroughFailover has a burst at 10 s, after a failover that took so many seconds and lost
	// what was written since lostSince.
	floodThroughFailover := func(s *story, took, lostSince float64) {
		s.take(7.35, 0, "flooded", 65, false) // This empties the bucket.
		flood(s, 10)
		failover := &s.Faults[len(s.Faults)-1]
		failover.Kind, failover.Loses, failover.LostSince = history.StoreFailedOver, true, seconds(lostSince)
		failover.Start, failover.Applied = seconds(10-took), seconds(10-took)
		for _, audited := range []bool{false, true} {
			s.Events = append(s.Events, history.Event{Name: "store_lost_data", Time: seconds(10.1), Audited: audited})
		}
		for _, call := range s.calls {
			call.Degraded = call.Degraded && call.Start >= failover.Start
		}
	}
	checkTales(t, []tale{
		{"the key keeps to its rate", "", func(s *story) {
			flood(s, 99)
		}},
		{"a burst at the return", NoBurst, func(s *story) {
			flood(s, 10)
		}},
		{"a burst at the ramp's end", NoBurst, func(s *story) {
			flood(s, 12)
		}},
		{"lost usage comes back after an instant failover", "", func(s *story) {
			floodThroughFailover(s, 0.01, 7)
		}},
		{"more than the lost usage comes back", NoBurst, func(s *story) {
			floodThroughFailover(s, 0.01, 9.5)
		}},
		{"lost usage comes back after a failover that nodes notice", NoBurst, func(s *story) {
			floodThroughFailover(s, 0.2, 7)
		}},
		{"a burst after the flood was broken off", "", func(s *story) {
			flood(s, 12)
			s.fault(history.NodePaused, 1, 11, 11.5)
		}},
		{"a burst for a key that was idle", "", func(s *story) {
			s.outage(5, 10)
			s.take(13, 0, "flooded", 60, false)
		}},
	})
}

func TestLimitsThatFailClosed(t *testing.T) {
	checkTales(t, []tale{
		{"a quota is filled", "", func(s *story) {
			s.take(1, 0, "quota", 2, false)
		}},
		{"a quota is passed", Exact, func(s *story) {
			s.take(1, 0, "quota", 2, false)
			s.outage(5, 10)
			s.take(11, 0, "quota", 1, false)
		}},
		{"a loss empties a quota", "", func(s *story) {
			s.take(1, 0, "quota", 2, false)
			s.flush(2)
			s.take(3, 0, "quota", 2, false)
		}},
		{"a permit is passed on", "", func(s *story) {
			s.refund(2, 0, s.call(1, 0, history.Check, "permits"), 0)
			s.refund(4, 0, s.call(3, 0, history.Check, "permits"), 0)
		}},
		{"a permit is held twice", Exact, func(s *story) {
			s.refund(4, 0, s.call(1, 0, history.Check, "permits"), 0)
			s.refund(4, 0, s.call(3, 0, history.Check, "permits"), 0)
		}},
	})
}
