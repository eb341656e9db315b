package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/queue/jobs"
)

// MaxJobs is how many one call may name.
const MaxJobs = 1000

// noUpstream is the state of a retired queue whose jobs have nowhere to go.
const noUpstream = "no_upstream"

// QueueStatus is the whole fleet's, but for the states breaker_open, forced, no_upstream and unavailable, which are this node's.
type QueueStatus struct {
	Route string `json:"route"`
	// Retired says that the file no longer has a route of that name with a queue.
	Retired bool `json:"retired,omitempty"`
	// State is idle, draining, paused, retry_after, breaker_open, forced, no_upstream or unavailable.
	State    string `json:"state"`
	Depth    int64  `json:"depth"`
	MaxDepth int64  `json:"max_depth"`
	Dead     int64  `json:"dead"`
	OldestMS int64  `json:"oldest_ms"`
	// PerSecond is measured. DrainMS goes by that, or else by the route's rate, and is nil with neither.
	PerSecond float64     `json:"per_second"`
	DrainMS   *int64      `json:"drain_ms"`
	Pause     *jobs.Pause `json:"pause,omitempty"`
	Error     string      `json:"error,omitempty"`
}

// QueueStatuses asks the broker. The routes' queues come first, and then the retired ones that have jobs, dead or not.
func (g *Gateway) QueueStatuses(ctx context.Context) []QueueStatus {
	queues := g.listQueues(ctx)
	all := make([]QueueStatus, len(queues))
	var asking sync.WaitGroup
	for i, q := range queues {
		asking.Go(func() { all[i] = q.status(ctx) })
	}
	asking.Wait()
	return slices.DeleteFunc(all, func(s QueueStatus) bool { return s.Retired && s.Error == "" && s.Depth+s.Dead == 0 })
}

func (g *Gateway) listQueues(ctx context.Context) (queues []*queued) {
	t := g.table.Load()
	// While the broker is down, the routes' queues say so at once.
	if t.queued != nil && !g.census.hasListed.Load() && (len(t.queued) == 0 || t.queued[0].queued.Ready(ctx) == nil) {
		_ = g.census.await(ctx) // the log has its failure
	}
	for _, r := range t.queued {
		if to := r.queued.target.Load(); to != nil && !to.isRetired {
			queues = append(queues, r.queued)
		}
	}
	for _, q := range g.retiredQueues() {
		if !slices.Contains(queues, q) {
			queues = append(queues, q)
		}
	}
	return queues
}

func (q *queued) status(ctx context.Context) QueueStatus {
	to := q.target.Load()
	stats, err := q.Stats(ctx)
	if err != nil {
		return QueueStatus{
			Route:    q.name,
			Retired:  to.isRetired,
			State:    "unavailable",
			MaxDepth: to.queue.MaxDepth,
			Error:    err.Error(),
		}
	}
	s := QueueStatus{
		Route:     q.name,
		Retired:   to.isRetired,
		State:     to.blockedBy(),
		Depth:     stats.Depth,
		MaxDepth:  to.queue.MaxDepth,
		Dead:      stats.Dead,
		OldestMS:  stats.Oldest.Milliseconds(),
		PerSecond: stats.PerSecond,
		Pause:     stats.Pause,
	}
	if q.isStranded.Load() && s.Depth > 0 {
		s.State = noUpstream
	}
	if survey := q.survey.Load(); to.isRetired && survey != nil && survey.IsServed {
		s.State = "" // another node delivers
	}
	switch {
	case stats.Pause != nil:
		s.State = "paused"
	case stats.HeldFor > 0:
		s.State = "retry_after"
	case s.State == "" && s.Depth > 0:
		s.State = "draining"
	case s.State == "":
		s.State = "idle"
	}
	if rate := cmp.Or(stats.PerSecond, to.queue.PerSecond); s.Depth == 0 {
		s.DrainMS = new(int64(0))
	} else if rate > 0 {
		s.DrainMS = new(stats.HeldFor.Milliseconds() + int64(1000*float64(s.Depth)/rate))
	}
	return s
}

// ErrNoQueue is for a route that is not there, or has none.
var ErrNoQueue = errors.New("there is no route with a queue")

// operatedQueue is findQueue with an error that suggests a name.
func (g *Gateway) operatedQueue(ctx context.Context, name string) (*queued, error) {
	q, err := g.findQueue(ctx, name)
	if err == nil && q.target.Load() == nil {
		err = ErrNoQueue // its file is still being loaded
	}
	if !errors.Is(err, ErrNoQueue) {
		return q, err
	}
	var names []string
	for _, q := range g.listQueues(ctx) {
		names = append(names, q.name)
	}
	if names == nil {
		return nil, ErrNoQueue
	}
	return nil, fmt.Errorf("%w named %.64q; %s", ErrNoQueue, name, yamlfile.Suggest(name, names))
}

// PauseQueue pauses or resumes the workers of every node on the broker. It does the same to the
// retired queues that the route has succeeded.
func (g *Gateway) PauseQueue(ctx context.Context, name string, paused bool, actor, reason string) (QueueStatus, error) {
	named, err := g.operatedQueue(ctx, name)
	if err != nil {
		return QueueStatus{}, err
	}
	pause := &jobs.Pause{By: actor, Reason: reason, Since: time.Now()}
	kind := event.QueuePaused
	if !paused {
		pause = nil
		kind = event.QueueResumed
	}
	for _, q := range g.listQueues(ctx) {
		successor := q.target.Load().successor
		if q != named && (successor == nil || successor.Name != name) {
			continue
		}
		if err := q.SetPause(ctx, pause); err != nil {
			return QueueStatus{}, err
		}
		g.Events.Emit(
			slog.LevelInfo,
			kind,
			slog.String(event.RouteKey, q.name),
			slog.String("by", actor),
			slog.String("reason", reason),
		)
	}
	return named.status(ctx), nil
}

// DeadJob has neither the request's query nor its body, which are its caller's.
type DeadJob struct {
	ID       string    `json:"id"`
	Method   string    `json:"method"`
	Path     string    `json:"path"`
	Reason   string    `json:"reason"`
	Attempts int       `json:"attempts"`
	Error    string    `json:"error"`
	Accepted time.Time `json:"accepted_at"`
	Ended    time.Time `json:"ended_at"`
}

// DeadPage has a Next for the page after it, unless it is empty.
type DeadPage struct {
	Jobs []DeadJob `json:"jobs"`
	Next int64     `json:"next,omitempty"`
}

// DeadJobs lists up to that many, oldest first.
func (g *Gateway) DeadJobs(ctx context.Context, name string, after int64, most int) (page DeadPage, err error) {
	q, err := g.operatedQueue(ctx, name)
	if err != nil {
		return page, err
	}
	// Each may be large, so they are read a few at a time.
	for page.Jobs = []DeadJob{}; len(page.Jobs) < most; after = page.Next {
		list, err := q.ListDead(ctx, after, min(most-len(page.Jobs), 100))
		if err != nil || len(list) == 0 {
			return page, err
		}
		for _, job := range list {
			request, _ := decodeRequest(job.Body) // its error says so
			page.Jobs = append(
				page.Jobs,
				DeadJob{
					job.ID,
					request.method,
					request.path,
					job.Reason,
					job.Attempts,
					job.Fault,
					job.Accepted,
					job.Ended,
				},
			)
			page.Next = job.Cursor
		}
	}
	return page, nil
}

// DeadJobsRequest names jobs to redrive or discard.
type DeadJobsRequest struct {
	IDs    []string `json:"ids"`
	Reason string   `json:"reason,omitempty"`
}

// DeadReceipt counts those that were, and lists the ids that were not among the dead.
type DeadReceipt struct {
	Done    int      `json:"done"`
	Missing []string `json:"missing"`
}

// TakeDead redrives or discards. After an error, some may have been.
func (g *Gateway) TakeDead(
	ctx context.Context,
	name string,
	discard bool,
	actor string,
	choice DeadJobsRequest,
) (DeadReceipt, error) {
	receipt := DeadReceipt{Missing: []string{}}
	q, err := g.operatedQueue(ctx, name)
	if err != nil {
		return receipt, err
	}
	take := q.Redrive
	kind := event.JobsRedriven
	if discard {
		take = q.Discard
		kind = event.JobsDiscarded
	}
	var mu sync.Mutex
	var taking errgroup.Group
	failed := false
	seen := map[string]bool{}
	taking.SetLimit(16)
	for _, id := range choice.IDs {
		mu.Lock()
		isSkipped := failed || seen[id]
		seen[id] = true
		mu.Unlock()
		if isSkipped {
			continue
		}
		taking.Go(func() error {
			err := take(ctx, id)
			mu.Lock()
			defer mu.Unlock()
			if errors.Is(err, jobs.ErrNotFound) {
				receipt.Missing = append(receipt.Missing, id)
				err = nil
			} else if err == nil {
				receipt.Done++
			}
			failed = failed || err != nil
			return err
		})
	}
	err = taking.Wait()
	if receipt.Done > 0 {
		g.Events.Emit(
			slog.LevelInfo,
			kind,
			slog.String(event.RouteKey, name),
			slog.String("by", actor),
			slog.Int("jobs", receipt.Done),
			slog.String("reason", choice.Reason),
		)
	}
	if err != nil {
		err = fmt.Errorf("after %d of these jobs: %w", receipt.Done, err)
	}
	return receipt, err
}
