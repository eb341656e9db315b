package robustness

import (
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
	"github.com/weirhq/weir/e2e/robustness/model"
	"github.com/weirhq/weir/internal/testenv"
)

// orders sends writes to the queued route. The backend says no to some, which ends a job too.
func orders(d *driver) {
	for d.sleep(100 * time.Millisecond) {
		name := d.newKey("order")
		isSoldOut := d.IntN(5) == 0
		via := d.anyNode()
		d.start(func() { via.submit(name, isSoldOut) })
	}
}

func (n *node) submit(name string, isSoldOut bool) {
	call := history.Call{Op: history.Submit, Request: name}
	order := object{"name": name, "sold_out": isSoldOut}
	n.post(&call, "http://"+n.gateway+ordersPath, order, func(status int, content []byte) history.Outcome {
		if status == http.StatusServiceUnavailable {
			return history.Unknown
		}
		var job struct{ ID string }
		if status != http.StatusAccepted || json.Unmarshal(content, &job) != nil || job.ID == "" {
			return history.Invalid
		}
		call.Job = job.ID
		return history.OK
	})
}

// drainQueues lists each node's jobs until its queues are empty. If some job is then missing, it goes
// on for as long as the model gives a node to show one.
func (f *fleet) drainQueues() {
	for _, n := range f.nodes {
		var emptySince int64
		testenv.Eventually(f.t, n.name+"'s queues to drain", func() bool {
			time.Sleep(probeEvery)
			n.requireAlive()
			steadyTime := n.steadyTime.Load()
			listing, err := n.listJobs()
			if err != nil || listing.Depth > 0 {
				emptySince = 0
				return false
			}
			if emptySince == 0 {
				emptySince = steadyTime
			}
			return len(model.MissingJobs(f.recorder.history().Calls, listing)) == 0 || steadyTime-emptySince > int64(recovery)
		})
	}
}

type queue struct {
	Route, State string
	Depth        int
}

func (n *node) queues() ([]queue, error) {
	var answer struct{ Queues []queue }
	err := n.ask(http.MethodGet, "/v1/queues", nil, &answer)
	return answer.Queues, err
}

// listJobs records what an operator can see. It asks only for the queues that the node lists.
func (n *node) listJobs() (*history.Call, error) {
	call := &history.Call{Op: history.ListJobs, Node: n.index, Start: n.fleet.recorder.now(), Outcome: history.OK}
	queues, err := n.queues()
	if err != nil {
		return nil, err
	}
	for _, q := range queues {
		if q.State == "unavailable" {
			return nil, fmt.Errorf("%s on %s is unavailable", q.Route, n.name)
		}
		dead, err := n.deadJobs(q.Route)
		if err != nil {
			return nil, err
		}
		call.Depth += q.Depth
		call.Dead = append(call.Dead, dead...)
	}
	n.fleet.recorder.addCall(call)
	return call, nil
}

func (n *node) deadJobs(route string) ([]string, error) {
	var ids []string
	var after int64
	for {
		var page struct {
			Next int64
			Jobs []struct{ ID string }
		}
		if err := n.ask(http.MethodGet, fmt.Sprintf("/v1/queues/%s/dead?after=%d", route, after), nil, &page); err != nil {
			return nil, err
		}
		if len(page.Jobs) == 0 {
			return ids, nil
		}
		for _, job := range page.Jobs {
			ids = append(ids, job.ID)
		}
		after = page.Next
	}
}
