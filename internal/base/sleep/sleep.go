// Package sleep waits for a time, or for a context to end.
package sleep

import (
	"context"
	"time"
)

// For returns the context's error, which is nil only if the whole time passed.
func For(ctx context.Context, d time.Duration) error {
	if d > 0 {
		select {
		case <-time.After(d):
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}
