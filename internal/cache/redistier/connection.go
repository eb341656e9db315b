package redistier

import (
	"cmp"
	"context"
	"crypto/rand"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/internal/base/redisconn"
	"github.com/weirhq/weir/internal/base/sleep"
)

// connection is a Redis client with one uninterrupted subscription. If the subscription breaks,
// messages may have been missed, so a new connection replaces it.
type connection struct {
	rueidis.Client
	// id is random, and names the private channel for heartbeats.
	id string
	// end closes the connection with the given cause.
	end context.CancelCauseFunc
	// room is the memory that the caches may use in Redis, as last measured. It is nil until
	// surveyed is closed.
	room     atomic.Pointer[room]
	surveyed chan struct{}
}

// heartbeatTimeout returns how long a connection may go without a heartbeat before it counts as
// broken.
func (t *Tier) heartbeatTimeout() time.Duration { return max(redisconn.StuckAfter, t.Timeout) }

// connectLoop connects, and reconnects after each failure, until ctx ends. It sends the result of
// the first attempt to first, and reports changes of health to OnHealth.
func (t *Tier) connectLoop(ctx context.Context, first chan<- error) {
	failing := false
	note := func(err error) {
		select {
		case first <- err:
		default:
		}
		if ctx.Err() == nil && failing != (err != nil) && t.OnHealth != nil {
			t.OnHealth(err)
		}
		failing = err != nil
	}
	for ; ctx.Err() == nil; _ = sleep.For(ctx, redialPause) {
		note(t.runConnection(ctx, func() { note(nil) }))
	}
}

// runConnection makes one connection, and returns the cause when it breaks. It checks the
// subscription by publishing heartbeats to itself, and calls onUp once the first has arrived.
func (t *Tier) runConnection(ctx context.Context, onUp func()) error {
	client, err := redisconn.Dial(t.client)
	if err != nil {
		return err
	}
	defer client.Close()
	var listening sync.WaitGroup
	defer listening.Wait()
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	defer t.conn.Store(nil)
	conn := &connection{Client: client, id: rand.Text(), end: end, surveyed: make(chan struct{})}
	t.running.Go(func() { t.surveyLoop(ctx, conn) })
	if client.Mode() == rueidis.ClientModeCluster {
		t.running.Go(func() { t.watchShards(ctx, conn) })
	}
	// A failover or a restart may be what broke the previous connection.
	t.announceRevert()
	heard := make(chan struct{}, 1)
	watchdog := time.AfterFunc(t.heartbeatTimeout(), func() { end(errNoHeartbeat) })
	defer watchdog.Stop()
	own := t.prefix + ":" + conn.id
	onMessage := func(m rueidis.PubSubMessage) {
		if m.Channel == t.prefix {
			t.handleMessage(m.Message)
			return
		}
		watchdog.Reset(t.heartbeatTimeout())
		if len(heard) == 0 {
			heard <- struct{}{}
		}
	}
	listening.Go(func() {
		subscribe := client.B().Subscribe().Channel(t.prefix, own).Build()
		err := client.Receive(ctx, subscribe, onMessage)
		end(cmp.Or(err, errDown))
	})
	for pause := time.Millisecond; ctx.Err() == nil; _ = sleep.For(ctx, pause) {
		if err := t.scripts.heartbeat.Exec(ctx, client, []string{own}, nil).Error(); err != nil {
			end(err)
		}
		pause = min(2*pause, heartbeatEvery)
		if len(heard) > 0 {
			isNew := t.conn.Swap(conn) == nil
			for _, r := range t.remotesNamed("") {
				r.refresh(ctx)
			}
			pause = heartbeatEvery
			if isNew {
				onUp()
			}
		}
	}
	return context.Cause(ctx)
}

// remotesNamed returns the handles of the caches with the given name, or all handles if the name is
// empty.
func (t *Tier) remotesNamed(name string) (remotes []*remote) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, r := range t.remotes {
		if name == "" || r.name == name {
			remotes = append(remotes, r)
		}
	}
	return remotes
}

// handleMessage applies a delete or a clear that a node has published. A message is a verb, the
// sender's id, the cache's name and a key, separated by spaces. Nodes of different releases
// exchange these messages, so the format must not change.
func (t *Tier) handleMessage(message string) {
	words := strings.SplitN(message, " ", 4)
	if len(words) < 4 {
		return
	}
	verb, sender, name, key := words[0], words[1], words[2], words[3]
	for _, r := range t.remotesNamed(name) {
		switch {
		case r.id == sender: // the sender has already updated its own memory
		case verb == "delete":
			r.listener.Deleted(key)
		default:
			r.invalidateEpoch()
		}
	}
}
