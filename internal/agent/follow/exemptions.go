package follow

import (
	"log/slog"
	"time"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/engine"
)

const (
	exemptionKey = "exemption"
	// maxExemptionEventGap is the longest time between events for an exemption that is in use. Its
	// first use is audited at once, and the gap then doubles up to this.
	maxExemptionEventGap = time.Minute
)

// exemptionCounter turns the use counts of exemptions into audit events.
type exemptionCounter struct {
	// retired holds the plans that were replaced since the last call to emit, because requests in
	// flight may still add to their exemptions' counts.
	retired []*engine.Plan
	byName  map[exemptionID]*exemptionCount
}

type exemptionID struct {
	name      string
	temporary bool
}

// exemptionCount holds the requests that used one exemption since its last event, when the next
// event is due, and the gap that will follow that event.
type exemptionCount struct {
	requests int64
	gap      time.Duration
	due      time.Time
}

func (u *exemptionCounter) retire(plan *engine.Plan) { u.retired = append(u.retired, plan) }

// gather moves the use counts out of the plan's exemptions into byName.
func (u *exemptionCounter) gather(plan *engine.Plan) {
	for _, p := range plan.Policies() {
		for _, x := range p.Exemptions {
			name := exemptionID{x.Name, x.Temporary}
			requests := x.Uses.Swap(0)
			if requests == 0 {
				continue
			}
			if u.byName[name] == nil {
				u.byName[name] = &exemptionCount{gap: upkeepEvery}
			}
			u.byName[name].requests += requests
		}
	}
}

// emit emits an event for each exemption that was used and whose event is due. If all is true, it
// does not wait for events to be due.
func (u *exemptionCounter) emit(events *event.Sink, current *engine.Plan, all bool) {
	if u.byName == nil {
		u.byName = map[exemptionID]*exemptionCount{}
	}
	for _, plan := range append(u.retired, current) {
		u.gather(plan)
	}
	u.retired = nil
	for name, counted := range u.byName {
		now := time.Now()
		switch {
		case now.Before(counted.due) && !all:
			// Keep counting until the next event is due.
		case counted.requests == 0:
			delete(u.byName, name)
		default:
			events.Emit(
				slog.LevelInfo,
				event.ExemptionUsed,
				slog.String(exemptionKey, name.name),
				slog.Bool("temporary", name.temporary),
				slog.Int64("requests", counted.requests),
			)
			*counted = exemptionCount{gap: min(2*counted.gap, maxExemptionEventGap), due: now.Add(counted.gap)}
		}
	}
}
