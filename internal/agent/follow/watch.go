package follow

import (
	"context"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"net/http"
	"time"

	"github.com/weirhq/weir/internal/api/client"
	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/base/sleep"
)

// WaitForPolicy blocks until a version is in force. If the node already has a version, it makes one
// short attempt to get a newer one, and returns nil. Otherwise it retries until ctx ends, and then
// returns ErrNoVersion. It fails at once if the control plane refuses the node, or sends a version
// that the node cannot run.
func (f *Follower) WaitForPolicy(ctx context.Context) error {
	if f.HasVersion() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, startupWait)
		defer cancel()
	}
	for pause := minBackoff; ; pause = min(2*pause, maxBackoff) {
		err := f.watchOnce(ctx, 0)
		f.mu.Lock()
		hasPlan := f.hasPlan
		refusal := f.refusal
		f.mu.Unlock()
		problem, isProblem := errors.AsType[httperr.Problem](err)
		switch {
		case hasPlan:
			return nil
		case err == nil && refusal != "":
			return errors.New(refusal)
		case client.IsUnauthorized(err):
			return fmt.Errorf(
				"the control plane refused this node: %w; it needs a token from `weir token create NAME --role node`",
				err,
			)
		case isProblem && problem.Status < http.StatusInternalServerError:
			return fmt.Errorf("the control plane refused this node: %w", err)
		}
		if sleep.For(ctx, pause) != nil {
			return errors.Join(ErrNoVersion, err)
		}
	}
}

// watchLoop applies changes from the control plane until ctx ends, with a jittered backoff after
// failures.
func (f *Follower) watchLoop(ctx context.Context) {
	pause := minBackoff
	wait := min(maxWatchWait, f.StaleAfter/3)
	// After a failure, the next watch asks for an immediate response, so recovery is seen at once.
	for next := wait; ctx.Err() == nil; {
		if f.watchOnce(ctx, next) == nil {
			pause = minBackoff
			next = wait
		} else if sleep.For(ctx, pause/2+mathrand.N(pause/2)) == nil {
			pause = min(2*pause, maxBackoff)
			next = 0
		}
	}
}

// watchOnce makes one watch call, which waits up to wait for a change, and applies the result.
func (f *Follower) watchOnce(ctx context.Context, wait time.Duration) error {
	f.mu.Lock()
	cursor := f.cursor
	f.mu.Unlock()
	cursor.Wait = wait.Milliseconds()
	cursor.Timeout = max(f.watchTimeout, minWatchTimeout)
	state, err := f.Control.Watch(ctx, cursor)
	refused := client.IsUnauthorized(err)
	if refused && !f.refused && f.failing {
		// The outage is already logged, but its cause has changed to a refused token. Log that too.
		f.Events.Failure(event.ControlFailing)(err)
	}
	f.refused = refused
	f.failing = err != nil
	if !errors.Is(ctx.Err(), context.Canceled) {
		f.health.Note(err)
	}
	if errors.Is(err, client.ErrSlow) {
		f.watchTimeout = min(2*cursor.Timeout, maxWatchTimeout)
	} else if err == nil {
		f.watchTimeout = 0
		f.applyState(state)
	}
	return err
}

// Await blocks until the node has received the given revision or ctx ends. In either case it
// returns the node's status.
func (f *Follower) Await(ctx context.Context, revision int64) fleet.Status {
	for {
		f.mu.Lock()
		done := f.cursor.Revision >= revision
		taken := f.applied
		f.mu.Unlock()
		if done {
			return f.Status()
		}
		select {
		case <-taken:
		case <-ctx.Done():
			return f.Status()
		}
	}
}
