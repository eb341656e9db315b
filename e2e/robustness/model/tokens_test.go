package model

import (
	"fmt"
	"testing"

	"github.com/weirhq/weir/e2e/robustness/history"
)

// chat adds a call to a model that takes half a second, and its bill. The budget is 1000 tokens.
func (s *story) chat(at float64, node int, tokens float64) billedCall {
	client := s.call(at, node, history.AskModel, "tokens")
	client.Request = fmt.Sprint("chat-", client.ID)
	client.End = seconds(at + 0.5)
	client.Complete = true
	bill := s.call(at+0.01, 0, history.Bill, "tokens")
	bill.Request = client.Request
	bill.Cost = tokens
	return billedCall{client: client, bill: bill}
}

func (s *story) chatDegraded(at float64, node int, tokens float64) billedCall {
	call := s.chat(at, node, tokens)
	call.client.Degraded = true
	return call
}

// chatUnanswered adds a call whose client left before the answer began.
func (s *story) chatUnanswered(at float64, node int, tokens float64) {
	client := s.chat(at, node, tokens).client
	client.Outcome = history.Unknown
	client.Complete = false
}

func TestModelBudget(t *testing.T) {
	checkTales(t, []tale{
		{"the bills add up to the budget", "", func(s *story) {
			s.chat(10, 0, 600)
			s.chat(10, 1, 400)
		}},
		{"calls in parallel pass it", ModelBudget, func(s *story) {
			s.chat(10, 0, 600)
			s.chat(10, 1, 401)
		}},
		{"each tenant has its own", "", func(s *story) {
			s.chat(10, 0, 1000)
			other := s.chat(10, 1, 1000)
			other.client.Key = "other"
			other.bill.Key = "other"
		}},
		{"a denied call reaches the provider", ModelBudget, func(s *story) {
			s.chat(10, 0, 1000)
			s.chat(11, 0, 10).client.Outcome = history.Denied
		}},
		{"it is passed by the errors of the prompts in progress", "", func(s *story) {
			s.chat(10, 0, 605).bill.PromptError = 5
			s.chat(10, 1, 403).bill.PromptError = 3
		}},
		{"it is passed by more than those", ModelBudget, func(s *story) {
			s.chat(10, 0, 605).bill.PromptError = 5
			s.chat(10, 1, 404).bill.PromptError = 3
		}},
		{"it is passed by the error of a call that ended long ago", ModelBudget, func(s *story) {
			s.chat(10, 0, 605).bill.PromptError = 5
			s.chat(20, 1, 400)
		}},
		{"a kill leaves a prompt's error unsettled", "", func(s *story) {
			s.chat(10, 0, 605).bill.PromptError = 5
			s.fault(history.NodeKilled, 0, 10.4, 12)
			s.chat(20, 1, 400)
		}},
		{"a kill frees a reservation", ModelBudget, func(s *story) {
			s.chat(10, 0, 600).client.Complete = false
			s.fault(history.NodeKilled, 0, 10.4, 12)
			s.chat(20, 1, 600)
		}},
		{"a stream that is left is free", ModelBudget, func(s *story) {
			s.chat(10, 0, 600).client.Complete = false
			s.chat(20, 0, 600)
		}},
		{"a call that is left before its answer is free", ModelBudget, func(s *story) {
			s.chatUnanswered(10, 0, 600)
			s.chat(20, 0, 600)
		}},
		{"a call with no answer may have timed out in a stall", "", func(s *story) {
			s.stalls.add(span{seconds(9.5), seconds(10.5)})
			s.chatUnanswered(10, 0, 600)
			s.chat(20, 0, 600)
		}},
	})
}

func TestModelBudgetThroughFaultsOfTheStore(t *testing.T) {
	checkTales(t, []tale{
		{"an outage admits 1% more", "", func(s *story) {
			s.chat(5, 0, 1000)
			s.outage(10, 20)
			s.chatDegraded(12, 1, 5)
			s.chatDegraded(13, 2, 5)
		}},
		{"an outage admits 1% more on each node", ModelBudget, func(s *story) {
			s.chat(5, 0, 1000)
			s.outage(10, 20)
			s.chatDegraded(12, 1, 10)
			s.chatDegraded(13, 2, 10)
		}},
		{"each of two outages admits 1% more", "", func(s *story) {
			s.chat(5, 0, 1000)
			s.outage(10, 20)
			s.chatDegraded(12, 1, 10)
			s.outage(30, 40)
			s.chatDegraded(32, 1, 10)
		}},
		{"an outage that admitted nothing excuses nothing", ModelBudget, func(s *story) {
			s.chat(5, 0, 1000)
			s.outage(10, 20)
			s.chat(30, 1, 10)
		}},
		{"what an outage admitted is not charged back", ModelBudget, func(s *story) {
			s.outage(10, 20)
			s.chatDegraded(12, 0, 600)
			s.chat(30, 0, 600)
		}},
		{"a call that timed out is not charged again", "", func(s *story) {
			s.outage(10, 20)
			s.chatDegraded(9.99, 0, 600).bill.Start = seconds(10.49)
			s.chat(30, 0, 600)
		}},
		{"a loss takes the last 2 seconds", "", func(s *story) {
			s.chat(9, 0, 600)
			s.flush(10)
			s.chat(20, 0, 600)
		}},
		{"a loss takes an older charge", ModelBudget, func(s *story) {
			s.chat(5, 0, 600)
			s.flush(10)
			s.chat(20, 0, 600)
		}},
		{"a stall kept that charge from being saved", "", func(s *story) {
			s.chat(5, 0, 600)
			s.stalls.add(span{seconds(5.5), seconds(9.5)})
			s.flush(10)
			s.chat(20, 0, 600)
		}},
		{"the only node with a copy is away", "", func(s *story) {
			s.pauseOthers(12)
			s.chat(5, 0, 600)
			s.fault(history.NodeStopped, 0, 9, 30)
			s.flush(10)
			s.chat(20, 1, 600)
		}},
		{"a loss after the last call excuses nothing", ModelBudget, func(s *story) {
			s.chat(9, 0, 600)
			s.chat(9, 1, 600)
			s.flush(10)
		}},
	})
}
