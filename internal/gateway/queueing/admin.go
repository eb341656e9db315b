package queueing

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

	"github.com/weirhq/weir/internal/api/gatewayapi"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/queue/jobs"
)

const (
	// deadBatch is how many dead jobs are read from the broker at once, since each may be large.
	deadBatch = 100
	// deadParallelism is how many dead jobs are redriven or discarded at once.
	deadParallelism = 16
)

// Admin has the commands with which operators inspect and control a Manager's queues. Each one
// blocks on the broker. A command for a route without a queue fails with gatewayapi.ErrNoQueue.
// Admin is safe for concurrent use.
type Admin struct {
	Manager *Manager
}

// Statuses returns the status of each route's queue, and then of each removed route's queue that
// still has jobs, dead or not. A queue that cannot be read has the state unavailable.
func (a Admin) Statuses(ctx context.Context) []gatewayapi.QueueStatus {
	queues := a.list(ctx)
	all := make([]gatewayapi.QueueStatus, len(queues))
	var asking sync.WaitGroup
	for i, q := range queues {
		asking.Go(func() { all[i] = statusOf(ctx, q) })
	}
	asking.Wait()
	return slices.DeleteFunc(all, func(s gatewayapi.QueueStatus) bool {
		return s.Retired && s.Error == "" && s.Depth+s.Dead == 0
	})
}

// list returns the queues of the current routes, and then those of removed routes. The target of
// each is not nil. It may wait for the first listing of the broker's queues.
func (a Admin) list(ctx context.Context) (queues []*Queue) {
	m := a.Manager
	live := m.table.Load().live
	// The first listing of the broker's queues is not awaited while the broker is down, so that the
	// statuses report the outage at once.
	if live != nil && !m.census.hasListed.Load() && live[0].Ready(ctx) == nil {
		_ = m.census.await(ctx) // A failed listing is logged where it happens.
	}
	for _, q := range live {
		if to := q.target.Load(); to != nil && !to.isRetired {
			queues = append(queues, q)
		}
	}
	for _, q := range m.retired() {
		if !slices.Contains(queues, q) {
			queues = append(queues, q)
		}
	}
	return queues
}

// find returns a route's queue, whose target is never nil. If there is no such queue, the error
// suggests a similar name. It may wait for the broker to list its queues.
func (a Admin) find(ctx context.Context, route string) (*Queue, error) {
	q, err := a.Manager.find(ctx, route)
	if err == nil && q.target.Load() == nil {
		err = gatewayapi.ErrNoQueue // The route's file is still being loaded.
	}
	if !errors.Is(err, gatewayapi.ErrNoQueue) {
		return q, err
	}
	var names []string
	for _, q := range a.list(ctx) {
		names = append(names, q.name)
	}
	if names == nil {
		return nil, gatewayapi.ErrNoQueue
	}
	return nil, fmt.Errorf("%w named %.64q; %s", gatewayapi.ErrNoQueue, route, yamlfile.Suggest(route, names))
}

// statusOf asks the broker for a queue's status. q.target must not be nil.
func statusOf(ctx context.Context, q *Queue) gatewayapi.QueueStatus {
	to := q.target.Load()
	s := gatewayapi.QueueStatus{Route: q.name, Retired: to.isRetired, MaxDepth: to.settings.MaxDepth}
	counts, err := q.Stats(ctx)
	if err != nil {
		s.State = "unavailable"
		s.Error = err.Error()
		return s
	}
	s.State = stateOf(q, to, counts)
	s.Depth = counts.Depth
	s.Dead = counts.Dead
	s.OldestMS = counts.Oldest.Milliseconds()
	s.PerSecond = counts.PerSecond
	if p := counts.Pause; p != nil {
		s.Pause = &gatewayapi.Pause{By: p.By, Reason: p.Reason, Since: p.Since}
	}
	perSecond := cmp.Or(counts.PerSecond, to.settings.PerSecond)
	if s.Depth == 0 {
		s.DrainMS = new(int64(0))
	} else if perSecond > 0 {
		s.DrainMS = new(counts.HeldFor.Milliseconds() + int64(1000*float64(s.Depth)/perSecond))
	}
	return s
}

// stateOf returns the word that describes a queue in its status, such as paused, draining or idle.
func stateOf(q *Queue, to *target, counts jobs.Stats) string {
	blockedBy := to.blockedBy()
	if q.isStranded.Load() && counts.Depth > 0 {
		blockedBy = stateNoUpstream
	}
	if survey := q.survey.Load(); to.isRetired && survey != nil && survey.IsServed {
		blockedBy = "" // Another node delivers the jobs.
	}
	switch {
	case counts.Pause != nil:
		return "paused"
	case counts.HeldFor > 0:
		return "retry_after"
	case blockedBy != "":
		return blockedBy
	case counts.Depth > 0:
		return "draining"
	}
	return "idle"
}

// Pause pauses or resumes a route's queue for the workers of every node on the broker, and returns
// its new status. It does the same to the queues of removed routes whose requests this route has
// taken over.
func (a Admin) Pause(
	ctx context.Context,
	route string,
	paused bool,
	actor, reason string,
) (gatewayapi.QueueStatus, error) {
	named, err := a.find(ctx, route)
	if err != nil {
		return gatewayapi.QueueStatus{}, err
	}
	var pause *jobs.Pause
	kind := event.QueueResumed
	if paused {
		pause = &jobs.Pause{By: actor, Reason: reason, Since: time.Now()}
		kind = event.QueuePaused
	}
	for _, q := range a.list(ctx) {
		successor := q.target.Load().successor
		if q != named && (successor == nil || successor.Name != route) {
			continue
		}
		if err := q.SetPause(ctx, pause); err != nil {
			return gatewayapi.QueueStatus{}, err
		}
		a.Manager.events.Emit(
			slog.LevelInfo,
			kind,
			slog.String(event.RouteKey, q.name),
			slog.String("by", actor),
			slog.String("reason", reason),
		)
	}
	return statusOf(ctx, named), nil
}

// DeadJobs returns up to limit of a queue's dead jobs, oldest first. after is the Next of the page
// before, or 0 for the first page.
func (a Admin) DeadJobs(ctx context.Context, route string, after int64, limit int) (gatewayapi.DeadPage, error) {
	q, err := a.find(ctx, route)
	if err != nil {
		return gatewayapi.DeadPage{}, err
	}
	page := gatewayapi.DeadPage{Jobs: []gatewayapi.DeadJob{}}
	for len(page.Jobs) < limit {
		batch, err := q.ListDead(ctx, after, min(limit-len(page.Jobs), deadBatch))
		if err != nil || len(batch) == 0 {
			return page, err
		}
		for _, job := range batch {
			request, _ := decodeRequest(job.Body) // If it cannot be read, the job's own error says so.
			page.Jobs = append(page.Jobs, gatewayapi.DeadJob{
				ID:       job.ID,
				Method:   request.method,
				Path:     request.path,
				Reason:   job.Reason,
				Attempts: job.Attempts,
				Error:    job.Fault,
				Accepted: job.Accepted,
				Ended:    job.Ended,
			})
			page.Next = job.Cursor
		}
		after = page.Next
	}
	return page, nil
}

// TakeDead queues the chosen dead jobs again, or deletes them if discard is set. It stops at the
// first error, and the receipt then counts the jobs that were done before it.
func (a Admin) TakeDead(
	ctx context.Context,
	route string,
	discard bool,
	actor string,
	choice gatewayapi.DeadJobsRequest,
) (gatewayapi.DeadReceipt, error) {
	q, err := a.find(ctx, route)
	if err != nil {
		return gatewayapi.DeadReceipt{Missing: []string{}}, err
	}
	take := q.Redrive
	kind := event.JobsRedriven
	if discard {
		take = q.Discard
		kind = event.JobsDiscarded
	}
	receipt, err := takeEach(choice.IDs, func(id string) error { return take(ctx, id) })
	if receipt.Done > 0 {
		a.Manager.events.Emit(
			slog.LevelInfo,
			kind,
			slog.String(event.RouteKey, route),
			slog.String("by", actor),
			slog.Int("jobs", receipt.Done),
			slog.String("reason", choice.Reason),
		)
	}
	if err != nil {
		return receipt, fmt.Errorf("after %d of these jobs: %w", receipt.Done, err)
	}
	return receipt, nil
}

// takeEach calls take once for each distinct id, several at a time. It starts no more calls after
// an error other than jobs.ErrNotFound.
func takeEach(ids []string, take func(id string) error) (gatewayapi.DeadReceipt, error) {
	receipt := gatewayapi.DeadReceipt{Missing: []string{}}
	var mu sync.Mutex
	var taking errgroup.Group
	taking.SetLimit(deadParallelism)
	failed := false
	seen := map[string]bool{}
	for _, id := range ids {
		mu.Lock()
		isSkipped := failed || seen[id]
		mu.Unlock()
		seen[id] = true
		if isSkipped {
			continue
		}
		taking.Go(func() error {
			err := take(id)
			mu.Lock()
			defer mu.Unlock()
			switch {
			case err == nil:
				receipt.Done++
			case errors.Is(err, jobs.ErrNotFound):
				receipt.Missing = append(receipt.Missing, id)
			default:
				failed = true
				return err
			}
			return nil
		})
	}
	err := taking.Wait()
	return receipt, err
}
