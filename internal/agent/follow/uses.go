package follow

import (
	"log/slog"
	"time"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/engine"
)

const (
	exemptionKey = "exemption"
	// An exemption's first use is audited at once, and the gaps then double up to this.
	longestUseGap = time.Minute
)

// uses turns exemptions' counts into events.
type uses struct {
	// retired plans may have counted a last few calls since they were replaced.
	retired []*engine.Plan
	byName  map[useName]*use
}

type useName struct {
	name      string
	temporary bool
}

type use struct {
	requests int64
	gap      time.Duration
	due      time.Time
}

func (u *uses) retire(plan *engine.Plan) { u.retired = append(u.retired, plan) }

func (u *uses) gather(plan *engine.Plan) {
	for _, p := range plan.Policies() {
		for _, x := range p.Exemptions {
			name := useName{x.Name, x.Temporary}
			requests := x.Uses.Swap(0)
			if requests == 0 {
				continue
			}
			if u.byName[name] == nil {
				u.byName[name] = &use{gap: upkeepEvery}
			}
			u.byName[name].requests += requests
		}
	}
}

func (u *uses) emit(events *event.Sink, current *engine.Plan, all bool) {
	if u.byName == nil {
		u.byName = map[useName]*use{}
	}
	for _, plan := range append(u.retired, current) {
		u.gather(plan)
	}
	u.retired = nil
	for name, counted := range u.byName {
		switch now := time.Now(); {
		case now.Before(counted.due) && !all:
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
			*counted = use{gap: min(2*counted.gap, longestUseGap), due: now.Add(counted.gap)}
		}
	}
}
