package model

import (
	"fmt"
	"testing"

	"github.com/weirhq/weir/e2e/robustness/history"
)

// submit adds a request that got a 202.
func (s *story) submit(at float64, node int) *history.Call {
	call := s.call(at, node, history.Submit, "")
	call.Request = fmt.Sprint("order-", call.ID)
	call.Job = fmt.Sprint("job-", call.ID)
	return call
}

// deliver adds an attempt for each status, a second apart.
func (s *story) deliver(at float64, job *history.Call, statuses ...int) {
	for i, status := range statuses {
		call := s.call(at+float64(i), 0, history.Deliver, "")
		call.Request = job.Request
		call.Status = status
	}
}

func (s *story) list(at float64, node, depth int, dead ...*history.Call) {
	call := s.call(at, node, history.ListJobs, "")
	call.Depth = depth
	for _, job := range dead {
		call.Dead = append(call.Dead, job.Job)
	}
}

// drain has the node list no waiting job from second 30 to second 35.
func (s *story) drain(node int, dead ...*history.Call) {
	s.list(30, node, 0, dead...)
	s.list(35, node, 0, dead...)
}

func TestJobs(t *testing.T) {
	checkTales(t, []tale{
		{"a job is retried until it is done", "", func(s *story) {
			s.deliver(2, s.submit(1, 0), 503, 404, 201)
			s.drain(0)
		}},
		{"a job is delivered twice", "", func(s *story) {
			s.deliver(2, s.submit(1, 0), 201, 201)
			s.drain(0)
		}},
		{"a job is dead", "", func(s *story) {
			job := s.submit(1, 0)
			s.deliver(2, job, 401, 401)
			s.drain(0, job)
		}},
		{"a request with no 202 is never delivered", "", func(s *story) {
			s.submit(1, 0).Outcome = history.Unknown
			s.drain(0)
		}},
		{"a job still waits", "", func(s *story) {
			s.submit(1, 0)
			s.list(30, 0, 1)
			s.list(35, 0, 1)
		}},
		{"a count lags", "", func(s *story) {
			s.submit(1, 0)
			s.list(20, 0, 0)
			s.list(30, 0, 1)
			s.list(35, 0, 0)
		}},
		{"a job comes after the queue was found empty", "", func(s *story) {
			s.submit(34.9, 0)
			s.drain(0)
		}},
		{"the machine stalls between two empty listings", "", func(s *story) {
			s.submit(1, 0)
			s.stalls.add(span{seconds(31), seconds(34)})
			s.drain(0)
		}},
		{"a kill loses a job", NoJobLost, func(s *story) {
			s.submit(1, 1)
			s.fault(history.NodeKilled, 1, 1.01, 3)
			s.drain(1)
		}},
		{"only another job is done", NoJobLost, func(s *story) {
			s.submit(1, 0)
			s.deliver(3, s.submit(2, 0), 201)
			s.drain(0)
		}},
		{"only another job is dead", NoJobLost, func(s *story) {
			s.submit(1, 0)
			s.drain(0, s.submit(2, 0))
		}},
		{"a dead job leaves the list", NoJobLost, func(s *story) {
			s.list(20, 0, 0, s.submit(1, 0))
			s.drain(0)
		}},
	})
}

func TestWhichAnswersEndAJob(t *testing.T) {
	var tales []tale
	for breaks, statuses := range map[Rule][]int{
		"":        {200, 201, 204, 304, 400, 402, 409, 410, 412, 422},
		NoJobLost: {302, 401, 403, 404, 405, 407, 429, 500, 503},
	} {
		for _, status := range statuses {
			tales = append(tales, tale{fmt.Sprint("the only attempt gets a ", status), breaks, func(s *story) {
				s.deliver(2, s.submit(1, 0), status)
				s.drain(0)
			}})
		}
	}
	checkTales(t, tales)
}
