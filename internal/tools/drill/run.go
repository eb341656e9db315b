package drill

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/limit/decision"
)

// run holds the traffic, the nodes and the calls of one limit in one scenario.
type run struct {
	*Options
	script  script
	traffic *traffic
	fleet   *fleet

	calls     []*call
	recovered bool
}

// call is one scheduled request and its result.
type call struct {
	// due is when to send the request, measured from the start of the traffic.
	due time.Duration
	// quiet is true for a request from the quiet caller, and false for one from the flood.
	quiet   bool
	request decision.Request

	sent               time.Time
	took               time.Duration
	version            int64
	answered, admitted bool
	degraded           bool
	// filled is true if the drilled limit itself denied the request.
	filled bool
	// at is the time of the decision, in microseconds. Times from Redis and from the nodes are
	// comparable, since all run on this machine.
	at int64
}

// send sends every call on schedule, however slow the responses are, as real callers do. It then
// waits for the responses, and for the nodes to recover.
func (r *run) send(ctx context.Context, start time.Time) {
	r.calls = r.traffic.schedule(r.script)
	var waiting sync.WaitGroup
	for i, c := range r.calls {
		if !sleepUntil(ctx, start.Add(c.due)) {
			break
		}
		waiting.Go(func() {
			c.sent = time.Now()
			answer, err := r.fleet.clients[i%r.Nodes].Check(ctx, &c.request)
			c.took = time.Since(c.sent)
			if err == nil {
				c.record(answer, r.traffic.limit.Name)
			}
		})
	}
	waiting.Wait()
	r.recovered = r.fleet.recovers(ctx, r.calls[0].request)
}

func (c *call) record(answer wire.CheckResponse, limit string) {
	c.answered = true
	c.admitted = answer.Allowed
	c.degraded = answer.Degraded
	c.version = answer.PolicyVersion
	c.filled = slices.ContainsFunc(answer.Limits, func(l wire.LimitResponse) bool {
		return l.Name == limit && !l.Allowed
	})
	id, _ := decision.ParseID(answer.ID) // The drill's own nodes wrote the ID, so it is valid.
	c.at = id.Time
}
