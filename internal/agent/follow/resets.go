package follow

import (
	"context"
	"time"
)

// resetCounters carries out the orders that it has not yet. One that the store fails is tried at the next upkeep.
func (f *Follower) resetCounters(ctx context.Context) {
	f.mu.Lock()
	orders := f.wanted.Resets
	f.mu.Unlock()
	done := map[string]bool{}
	for _, order := range orders {
		done[order.ID] = f.resetsDone[order.ID] || time.Now().After(order.Expires) ||
			f.policy.Engine.Reset(ctx, order.ID, order.Counter) == nil
	}
	f.resetsDone = done
}
