package model

import (
	"testing"

	"github.com/weirhq/weir/e2e/robustness/history"
)

func TestBudgetWithNoFault(t *testing.T) {
	checkTales(t, []tale{
		{"charges add up", "", func(s *story) {
			s.spend(1, 0, 100, 900)
			s.spend(2, 1, 900, 0)
			s.spend(3, 2, 1, 0).Outcome = history.Denied
		}},
		{"a charge is missing", Exact, func(s *story) {
			s.spend(1, 0, 100, 900)
			s.spend(2, 1, 100, 900)
		}},
		{"a charge is doubled", NoOvercharge, func(s *story) {
			s.spend(1, 0, 100, 900)
			s.peek(2, 800)
		}},
		{"a cost that fits is denied", Exact, func(s *story) {
			s.spend(1, 0, 100, 900)
			s.spend(2, 1, 900, 900).Outcome = history.Denied
		}},
		{"calls that overlap take either order", "", func(s *story) {
			s.spend(1, 0, 100, 700).End = seconds(3)
			s.spend(2, 1, 200, 800)
		}},
		{"calls that overlap both take the last of it", Exact, func(s *story) {
			s.spend(1, 0, 900, 100)
			s.spend(1, 1, 900, 100)
		}},
		{"a call with no answer counted", "", func(s *story) {
			s.spend(1, 0, 100, 0).Outcome = history.Unknown
			s.peek(9, 900)
		}},
		{"a call with no answer did not count", "", func(s *story) {
			s.spend(1, 0, 100, 0).Outcome = history.Unknown
			s.peek(9, 1000)
		}},
		{"a call that was never sent counted", NoOvercharge, func(s *story) {
			s.spend(1, 0, 100, 0).Outcome = history.NoEffect
			s.peek(9, 900)
		}},
		{"a refund is returned", "", func(s *story) {
			s.refund(2, 1, s.spend(1, 0, 100, 900), 40)
			s.peek(3, 940)
		}},
		{"a refund is not returned", NoOvercharge, func(s *story) {
			s.refund(2, 1, s.spend(1, 0, 100, 900), 40)
			s.peek(3, 900)
		}},
		{"a refund is returned twice", Exact, func(s *story) {
			s.refund(2, 1, s.spend(1, 0, 100, 900), 40)
			s.peek(3, 980)
		}},
		{"a reset empties the counter", "", func(s *story) {
			s.spend(1, 0, 100, 900)
			s.reset(2)
			s.spend(3, 0, 1000, 0)
		}},
		{"a reset does nothing", NoOvercharge, func(s *story) {
			s.spend(1, 0, 100, 900)
			s.reset(2)
			s.peek(3, 900)
		}},
		{"a reset with a warning comes late", "", func(s *story) {
			s.reset(0.5).Outcome = history.Unknown
			s.spend(1, 0, 100, 900)
			s.peek(9, 1000)
		}},
		{"an edit keeps usage", "", func(s *story) {
			s.spend(1, 0, 100, 900)
			s.peek(2, 900).Editions = []int{1}
			s.peek(3, 1900).Editions = []int{2}
		}},
		{"new decimals forget usage", SurvivesEdit, func(s *story) {
			s.spend(1, 0, 100, 900)
			s.peek(2, 1000).Editions = []int{1}
		}},
	})
}

func TestBudgetAfterLoss(t *testing.T) {
	checkTales(t, []tale{
		{"an old charge is restored", "", func(s *story) {
			s.spend(1, 0, 100, 900)
			s.flush(5)
			s.peek(5.1, 900)
		}},
		{"an old charge is lost", SurvivesLoss, func(s *story) {
			s.spend(1, 0, 100, 900)
			s.flush(5)
			s.peek(5.1, 1000)
		}},
		{"an old charge is restored twice", NoOvercharge, func(s *story) {
			s.spend(1, 0, 100, 900)
			s.flush(5)
			s.peek(9, 800)
		}},
		{"a recent charge is lost", "", func(s *story) {
			s.spend(1, 0, 100, 900)
			s.flush(2.5)
			s.peek(9, 1000)
		}},
		{"the machine stalled before the loss", "", func(s *story) {
			s.spend(1, 0, 100, 900)
			s.stalls.add(span{seconds(1.5), seconds(4.5)})
			s.flush(5)
			s.peek(9, 1000)
		}},
		{"a budget that was just spent is lost", SurvivesLoss, func(s *story) {
			s.spend(4.9, 0, 1000, 0)
			s.flush(5)
			s.peek(5.1, 1000)
		}},
		{"another node saw it spent", SurvivesLoss, func(s *story) {
			s.spend(4, 0, 1000, 0)
			s.spend(4.2, 1, 1, 0).Outcome = history.Denied
			s.fault(history.NodeKilled, 0, 4.5, 20)
			s.flush(5)
			s.peek(5.1, 1000)
		}},
		{"the node that took the charge is away, and the others had time to copy it", SurvivesLoss, func(s *story) {
			s.spend(1, 0, 100, 900)
			s.fault(history.NodeKilled, 0, 2, 10)
			s.flush(5)
			s.peek(5.1, 1000)
		}},
		{"the only node that knows is away", "", func(s *story) {
			s.pauseOthers(6)
			s.spend(1, 0, 100, 900)
			s.fault(history.NodeKilled, 0, 4, 10)
			s.flush(5)
			s.peek(10.5, 1000)
		}},
		{"the only node that knows has come back", SurvivesLoss, func(s *story) {
			s.pauseOthers(6)
			s.spend(1, 0, 100, 900)
			s.fault(history.NodeKilled, 0, 4, 10)
			s.flush(5)
			s.peek(14, 1000)
		}},
		{"its return overwrites newer charges", SurvivesLoss, func(s *story) {
			s.pauseOthers(6)
			s.spend(1, 0, 100, 900)
			s.fault(history.NodePaused, 0, 4, 10)
			s.flush(5)
			s.spend(9, 1, 30, 970)
			s.peek(14, 900)
		}},
		{"the only node that knows was killed before it could save", "", func(s *story) {
			s.pauseOthers(10)
			s.spend(1, 0, 100, 900)
			s.fault(history.NodeKilled, 0, 2, 3)
			s.flush(9)
			s.peek(14, 1000)
		}},
		{"an old refund is undone", NoOvercharge, func(s *story) {
			s.refund(2, 1, s.spend(1, 0, 100, 900), 40)
			s.flush(5)
			s.peek(9, 900)
		}},
		{"a recent refund is undone", "", func(s *story) {
			s.refund(4, 1, s.spend(1, 0, 100, 900), 40)
			s.flush(5)
			s.peek(9, 900)
		}},
		{"an old reset is undone", NoOvercharge, func(s *story) {
			s.spend(1, 0, 100, 900)
			s.reset(2)
			s.flush(5)
			s.peek(9, 900)
		}},
		{"a recent reset is undone", "", func(s *story) {
			s.spend(1, 0, 100, 900)
			s.reset(4)
			s.flush(5)
			s.peek(9, 900)
		}},
		{"an old reset is carried out again", SurvivesLoss, func(s *story) {
			s.reset(0.5)
			s.spend(1, 0, 100, 900)
			s.flush(5)
			s.peek(9, 1000)
		}},
		{"the loss is logged but not audited", LossReported, func(s *story) {
			s.spend(1, 0, 100, 900)
			s.flush(5)
			s.Events = s.Events[:1]
		}},
		{"only the first loss is reported", LossReported, func(s *story) {
			s.spend(1, 0, 100, 900)
			s.flush(5)
			s.spend(9, 0, 100, 800)
			s.flush(15)
			s.Events = s.Events[:2]
		}},
	})
}

func TestBudgetInOutage(t *testing.T) {
	checkTales(t, []tale{
		{"what was left, 1% and a request on each node pass", "", func(s *story) {
			s.spend(1, 0, 100, 900)
			s.outage(5, 10)
			s.spendDegraded(6, 0, 910)
			for node := range 3 {
				s.spendDegraded(7, node, 1)
			}
			s.peek(14, 0)
		}},
		{"a little more passes", OutageBudget, func(s *story) {
			s.spend(1, 0, 100, 900)
			s.outage(5, 10)
			s.spendDegraded(6, 0, 910)
			s.spendDegraded(7, 1, 1)
			s.spendDegraded(8, 1, 1)
		}},
		{"each node admits a large cost", OutageBudget, func(s *story) {
			s.outage(5, 10)
			s.spendDegraded(6, 0, 900)
			s.spendDegraded(6, 1, 900)
		}},
		{"a kill gives a fresh allowance", OutageBudget, func(s *story) {
			s.spend(1, 0, 1000, 0)
			s.outage(5, 10)
			s.spendDegraded(6, 0, 8)
			s.fault(history.NodeKilled, 0, 7, 8)
			s.spendDegraded(9, 0, 8)
		}},
		{"a refund makes room", "", func(s *story) {
			s.outage(5, 10)
			s.refund(7, 0, s.spendDegraded(6, 0, 900), 900)
			s.spendDegraded(8, 0, 900)
		}},
		{"a refund after the charge-back is not returned", NoOvercharge, func(s *story) {
			s.outage(5, 10)
			s.refund(15, 0, s.spendDegraded(6, 0, 5), 2)
			s.peek(19, 995)
		}},
		{"it is charged back", "", func(s *story) {
			s.outage(5, 10)
			s.spendDegraded(6, 0, 5)
			s.peek(10.5, 1000)
			s.peek(14, 995)
		}},
		{"it is never charged back", ChargedBack, func(s *story) {
			s.outage(5, 10)
			s.spendDegraded(6, 0, 5)
			s.peek(14, 1000)
		}},
		{"it is charged back twice", NoOvercharge, func(s *story) {
			s.outage(5, 10)
			s.spendDegraded(6, 0, 5)
			s.peek(14, 990)
		}},
		{"the node that owes is still down", "", func(s *story) {
			s.outage(5, 10)
			s.spendDegraded(6, 0, 5)
			s.fault(history.NodeStopped, 0, 7, 20)
			s.peek(19, 1000)
		}},
		{"a call that timed out did not count", "", func(s *story) {
			s.outage(5, 10)
			s.spendDegraded(6, 0, 5).End = seconds(6.5)
			s.peek(14, 1000)
		}},
		{"a denial that timed out counted", "", func(s *story) {
			s.outage(5, 10)
			call := s.spendDegraded(6, 0, 5)
			call.End = seconds(6.5)
			call.Outcome = history.Denied
			s.peek(14, 995)
		}},
		{"a prompt denial counted", NoOvercharge, func(s *story) {
			s.outage(5, 10)
			s.spendDegraded(6, 0, 5).Outcome = history.Denied
			s.peek(14, 995)
		}},
	})
}
