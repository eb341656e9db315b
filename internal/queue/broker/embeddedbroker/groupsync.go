package embeddedbroker

import (
	"context"
	"sync"

	"golang.org/x/sync/errgroup"
)

// syncGroup is a group commit. Callers that arrive while one batch of syncs runs share the next
// batch.
type syncGroup struct {
	mu sync.Mutex
	// next is the batch of syncs that new callers join, or nil if no caller waits.
	next      *syncRound
	isRunning bool
}

// syncRound is one batch of syncs, with how much of each stream must be synced.
type syncRound struct {
	streams map[*streamFiles]scope
	// done is closed once err is set.
	done chan struct{}
	err  error
}

// sync blocks until the streams have been synced by a batch that began after the call, or until ctx
// ends.
func (g *syncGroup) sync(ctx context.Context, wanted scope, streams ...*streamFiles) error {
	round := g.join(wanted, streams)
	select {
	case <-round.done:
		return round.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// join adds the streams to the next batch of syncs, and returns that batch. It starts a goroutine
// to run the batches if none is running.
func (g *syncGroup) join(wanted scope, streams []*streamFiles) *syncRound {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.next == nil {
		g.next = &syncRound{streams: map[*streamFiles]scope{}, done: make(chan struct{})}
	}
	for _, stream := range streams {
		g.next.streams[stream] = max(g.next.streams[stream], wanted)
	}
	if !g.isRunning {
		g.isRunning = true
		go g.run()
	}
	return g.next
}

// run performs one batch of syncs after another until no caller waits.
func (g *syncGroup) run() {
	for round := g.takeNext(); round != nil; round = g.takeNext() {
		// Syncs that run together can share one commit of the file system's journal.
		var syncing errgroup.Group
		for stream, wanted := range round.streams {
			syncing.Go(func() error { return stream.sync(wanted) })
		}
		round.err = syncing.Wait()
		close(round.done)
	}
}

// takeNext returns the batch of syncs that is waiting. If there is none, it marks the group as idle
// and returns nil.
func (g *syncGroup) takeNext() *syncRound {
	g.mu.Lock()
	defer g.mu.Unlock()
	round := g.next
	g.next = nil
	g.isRunning = round != nil
	return round
}
