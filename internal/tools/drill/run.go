package drill

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/limit/engine"
)

// run is one limit's part in a scenario.
type run struct {
	*Options
	script  script
	traffic *traffic
	fleet   *fleet

	calls     []*call
	recovered bool
}

// call is a request and what became of it.
type call struct {
	due     time.Duration
	quiet   bool
	request engine.Request

	sent                        time.Time
	took                        time.Duration
	version                     int64
	answered, admitted, offline bool
	// filled says that the drilled limit itself had no room.
	filled bool
	// at is when it was decided, in microseconds. Redis and the nodes share this machine's clock.
	at int64
}

// send keeps to the schedule however slow the answers are, as real callers do.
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
				c.note(answer, r.traffic.limit.Name)
			}
		})
	}
	waiting.Wait()
	r.recovered = r.fleet.recovers(ctx, r.calls[0].request)
}

func (c *call) note(answer wire.Answer, limit string) {
	c.answered = true
	c.admitted = answer.Allowed
	c.offline = answer.Degraded
	c.version = answer.PolicyVersion
	c.filled = slices.ContainsFunc(
		answer.Limits,
		func(l wire.LimitAnswer) bool { return l.Name == limit && !l.Allowed },
	)
	id, _ := engine.ParseID(answer.ID) // the drill's own nodes wrote it
	c.at = id.Time
}
