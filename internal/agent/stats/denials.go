package stats

import (
	"encoding/json"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/limit/engine"
)

// These constants bound the denial records in one activity report. Half of the count and half of
// the size are reserved for causes that have no record yet, so that one flood cannot crowd out
// other callers.
const (
	maxDenials    = 1000
	maxDenialSize = 1 << 20
	// maxRecordsPerCause is how many denials with the same cause get a record of their own.
	maxRecordsPerCause = 5
)

// denials holds the records of denials until the next activity report takes them. It is safe for
// concurrent use.
type denials struct {
	mu sync.Mutex
	denialBuffer
	// dropped counts the denials that have no record, and are not counted on the record of a
	// similar denial.
	dropped atomic.Int64
}

// denialBuffer holds the records for one activity report, and their approximate size in bytes.
type denialBuffer struct {
	records []*record
	size    int
	// groups is keyed by the part of a cause that can be read from a denial's ID.
	groups map[uint64]*group
}

// group tracks the records of the denials whose IDs show the same cause.
type group struct {
	cause   uint64
	records int
	latest  *record
	// isMixed is true if denials with different causes have collided in this group. A denial's ID
	// then does not tell which of the records explains it.
	isMixed bool
}

// record is one recorded denial. alike counts the later denials with the same cause that it stands
// for, and first and last bound their times, in microseconds.
type record struct {
	*engine.Snapshot
	group              *group
	alike, first, last int64
}

// hasRoom reports whether the records fill less than 1/parts of their bounds.
func (d *denials) hasRoom(parts int) bool {
	return len(d.records) < maxDenials/parts && d.size < maxDenialSize/parts
}

// add gives a denied call its own record, counts it on a record with the same cause, or drops it if
// there is no room.
func (d *denials) add(c *engine.Call) {
	id := c.Decision.ID
	d.mu.Lock()
	defer d.mu.Unlock()
	g := d.groups[c.CauseInID()]
	isRepeat := g != nil && g.cause == c.Cause()
	if g != nil && !isRepeat {
		g.isMixed = true
	}
	switch {
	case isRepeat && (g.records >= maxRecordsPerCause || !d.hasRoom(2)):
		// Count the denial on the latest record with the same cause.
		similar := g.latest
		similar.alike++
		similar.first = min(similar.first, id.Time)
		similar.last = max(similar.last, id.Time)
		return
	case !d.hasRoom(1) || g != nil && g.records >= 2*maxRecordsPerCause:
		d.dropped.Add(1)
		return
	case g == nil:
		g = &group{cause: c.Cause()}
		if d.groups == nil {
			d.groups = map[uint64]*group{}
		}
		d.groups[c.CauseInID()] = g
	}
	g.latest = &record{Snapshot: c.Snapshot(), group: g, first: math.MaxInt64}
	g.records++
	d.records = append(d.records, g.latest)
	d.size += g.latest.Size
}

// take returns the records and empties the buffer. It also bounds their total size as JSON, since
// escaping makes some strings longer.
func (d *denials) take(node, region string) (taken []fleet.Denial) {
	d.mu.Lock()
	records := d.records
	d.denialBuffer = denialBuffer{}
	d.mu.Unlock()
	room := 2 * maxDenialSize
	for _, r := range records {
		if r.group.isMixed {
			d.dropped.Add(r.alike)
			r.alike = 0
		}
		denial := fleet.Denial{Explanation: r.Explain(node, region), Alike: r.alike}
		if r.alike > 0 {
			denial.First = time.UnixMicro(r.first).UTC()
			denial.Last = time.UnixMicro(r.last).UTC()
		}
		text, err := json.Marshal(denial)
		if err != nil || len(text) > room {
			d.dropped.Add(1 + r.alike)
			continue
		}
		taken = append(taken, denial)
		room -= len(text)
	}
	return taken
}
