package stats

import (
	"slices"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/limit/engine"
)

const (
	// While a slice waits for the control plane, the next takes in slowSeal. Beyond maxWaiting, the oldest is lost.
	slowSeal   = time.Minute
	maxWaiting = 15
	// maxPoints bounds a slice that no one comes for.
	maxPoints = 1000
)

// history is what the control plane has yet to get.
type history struct {
	sums   fleet.Sums
	points []fleet.Point
	// burnt is how much of the guard's count earlier slices have.
	burnt              engine.Burn
	number             int64
	sealedAt, summedAt time.Time
	waiting            []fleet.Slice
}

func (h *history) add(taken *tallies, region string, now time.Time) {
	// A drain comes just after the second that it is for.
	point := fleet.Point{At: now.Add(-drainEvery / 10).Truncate(fleet.PointSpan).Unix()}
	for _, r := range taken.rows {
		h.sums.AddRow(fleet.RowKey{Labels: r.Labels, Region: region}, &r.Counts)
		point.Add(fleet.Point{Requests: r.Requests, Denied: r.Denied, Degraded: r.Degraded, Errors: r.Errors})
	}
	for _, l := range taken.limits {
		if l.Within+l.Over > 0 {
			h.sums.AddLimit(
				fleet.LimitCount{Name: l.name, Shadow: l.Shadow, Requests: l.Within + l.Over, Refused: l.Over},
			)
		}
	}
	h.sums.Trim(2 * fleet.KeptRows)
	switch n := len(h.points); {
	case len(taken.rows) == 0:
	case n > 0 && h.points[n-1].At == point.At:
		h.points[n-1].Add(point)
	case n < maxPoints:
		h.points = append(h.points, point)
	}
}

// Next gives the oldest slice that has not been delivered, or nil. It takes the engine's count for a guarded canary.
// With flush, nothing is held back for a later slice.
func (r *Recorder) Next(burn engine.Burn, flush bool) *fleet.Slice {
	r.mu.Lock()
	defer r.mu.Unlock()
	h := &r.history
	if len(h.waiting) == 0 || flush && len(h.waiting) < 2 || time.Since(h.sealedAt) >= slowSeal {
		r.drain()
		r.seal(burn, flush)
		r.issuers.save()
	}
	if len(h.waiting) == 0 {
		return nil
	}
	return new(h.waiting[0])
}

func (r *Recorder) seal(burn engine.Burn, flush bool) {
	h := &r.history
	if burn.Run != h.burnt.Run {
		h.burnt = engine.Burn{Run: burn.Run}
	}
	s := fleet.Slice{Number: h.number + 1, At: time.Now(), Points: h.points, Denials: r.denials.take(r.Node, r.Region)}
	// Sums are what costs the control plane most, so they keep their pace when reports come faster.
	if flush || s.At.Sub(h.summedAt) >= fleet.ReportEvery {
		s.Period = h.sums.Period(fleet.KeptRows)
		h.sums = fleet.Sums{}
		h.summedAt = s.At
	}
	if burn != h.burnt {
		s.Burn = engine.Burn{
			Run:      burn.Run,
			Requests: burn.Requests - h.burnt.Requests,
			Extra:    burn.Extra - h.burnt.Extra,
		}
	}
	var isNews bool
	s.Issuers, isNews = r.issuers.forSlice()
	if !isNews && len(s.Rows) == 0 && len(s.Points) == 0 && len(s.Denials) == 0 && s.Burn.Run == "" {
		return
	}
	if len(h.waiting) == maxWaiting {
		for _, lost := range h.waiting[0].Denials {
			r.denials.dropped.Add(1 + lost.Alike)
		}
		h.waiting = slices.Delete(h.waiting, 0, 1)
	}
	h.points = nil
	h.burnt = burn
	h.number = s.Number
	h.sealedAt = s.At
	h.waiting = append(h.waiting, s)
}

// Delivered takes what Next gave, or nil, and reports whether more wait.
func (r *Recorder) Delivered(s *fleet.Slice) (more bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	h := &r.history
	if s != nil {
		r.issuers.noteDelivered(s.Issuers)
	}
	h.waiting = slices.DeleteFunc(h.waiting, func(w fleet.Slice) bool { return s != nil && w.Number <= s.Number })
	return len(h.waiting) > 0
}
