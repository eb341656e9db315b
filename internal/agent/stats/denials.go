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

// The bounds of one slice's denials. Half of each is kept for causes that have no record yet, so that a flood crowds out no one else.
const (
	maxDenials    = 1000
	maxDenialSize = 1 << 20
	// recordsOfCause is how many denials with one cause get a record of their own.
	recordsOfCause = 5
)

// denials keeps records until the next slice.
type denials struct {
	mu sync.Mutex
	heldDenials
	dropped atomic.Int64
}

type heldDenials struct {
	records []*record
	size    int
	// groups is by the part of a cause that an id has.
	groups map[uint64]*group
}

type group struct {
	cause   uint64
	records int
	latest  *record
	// isMixed says that another cause has the same part, so that an id cannot tell which record stands for it.
	isMixed bool
}

type record struct {
	*engine.Snapshot
	group              *group
	alike, first, last int64
}

func (d *denials) hasRoom(parts int) bool {
	return len(d.records) < maxDenials/parts && d.size < maxDenialSize/parts
}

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
	case isRepeat && (g.records >= recordsOfCause || !d.hasRoom(2)):
		like := g.latest
		like.alike = like.alike + 1
		like.first = min(like.first, id.Time)
		like.last = max(like.last, id.Time)
		return
	case !d.hasRoom(1) || g != nil && g.records >= 2*recordsOfCause:
		d.dropped.Add(1)
		return
	case g == nil:
		g = (&group{cause: c.Cause()})
		if d.groups == nil {
			d.groups = map[uint64]*group{}
		}
		d.groups[c.CauseInID()] = g
	}
	g.latest = &record{Snapshot: c.Snapshot(), group: g, first: math.MaxInt64}
	g.records = g.records + 1
	d.records = append(d.records, g.latest)
	d.size = d.size + g.latest.Size
}

// take also holds the records to a size as JSON, in which some texts grow.
func (d *denials) take(node, region string) (taken []fleet.Denial) {
	d.mu.Lock()
	records := d.records
	d.heldDenials = heldDenials{}
	d.mu.Unlock()
	room := 2 * maxDenialSize
	for _, r := range records {
		if r.group.isMixed {
			d.dropped.Add(r.alike)
			r.alike = 0
		}
		denial := fleet.Denial{Explanation: r.Explain(node, region), Alike: r.alike}
		if r.alike > 0 {
			denial.First, denial.Last = time.UnixMicro(r.first).UTC(), time.UnixMicro(r.last).UTC()
		}
		if text, err := json.Marshal(denial); err != nil || len(text) > room {
			d.dropped.Add(1 + r.alike)
		} else {
			taken = append(taken, denial)
			room = room - len(text)
		}
	}
	return taken
}
