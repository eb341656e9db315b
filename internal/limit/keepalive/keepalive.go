// Package keepalive renews a ticket while its request runs, and finishes it afterwards.
package keepalive

import (
	"context"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/limit/engine"
)

// Ticket is what a decision holds. If the store is down, its charges stand and its permits lapse.
type Ticket interface {
	Hold() time.Duration
	// Release frees only the permits.
	Release()
	Renew(context.Context) (isGone bool)
	Finish(ctx context.Context, status int)
}

// Alive renews the ticket until end is called, which finishes it with a status.
// If the context ends first, its permits are freed then.
func Alive(ctx context.Context, t Ticket) (end func(status int)) {
	ended := make(chan struct{})
	lasting := context.WithoutCancel(ctx)
	go func() {
		// Two renewals in a row may fail before a permit is lost.
		renewals := time.NewTicker(t.Hold()/4 + 1)
		defer renewals.Stop()
		for {
			select {
			case <-ended:
				return
			case <-ctx.Done():
				t.Release()
				return
			case <-renewals.C:
				if t.Renew(lasting) {
					renewals.Stop()
				}
			}
		}
	}()
	var once sync.Once
	return func(status int) {
		once.Do(func() {
			close(ended)
			t.Finish(lasting, engine.KnownStatus(status))
		})
	}
}
