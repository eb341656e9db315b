package control

import (
	"context"
	"crypto/rand"
	"slices"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
)

const maxResets = 100

// Reset orders every node to empty a counter. denial is the one that led to it, if any.
func (p *Plane) Reset(
	ctx context.Context,
	actor Actor,
	counter engine.Counter,
	denial engine.ID,
	reason string,
) (r fleet.Reset, err error) {
	if err := checkReason(reason); err != nil {
		return r, err
	}
	err = p.change(ctx, actor, func(t *tx) error {
		t.Resets = slices.DeleteFunc(t.Resets, func(old fleet.Reset) bool { return !old.Expires.After(t.at) })
		if len(t.Resets) >= maxResets {
			return conflict(
				"%d counters have been reset in the last %s; for more callers, grant an exemption",
				maxResets,
				policy.SpanWords(engine.ResetLife),
			)
		}
		r = fleet.Reset{ID: rand.Text(), Counter: counter, Expires: t.at.Add(engine.ResetLife)}
		t.Resets = append(t.Resets, r)
		t.audit(
			"counter_reset",
			storable("limit "+counter.Limit, maxNameSize),
			details{"key": storable(counter.Key, 500), "reason": reason, "denial": denial},
		)
		t.released()
		return nil
	})
	return r, err
}
