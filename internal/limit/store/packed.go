package store

import (
	"sync"
	"time"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/limit/algorithm"
)

// These are the bits in the flags of a packed charge.
const (
	flagClosed = 1 << iota
	flagOtherwise
)

// Pack appends the charge to b, for a ticket or for another region, and returns the result. The
// encoding is a stored format. It leaves out Slack, the outcome, and the rule's End and Text.
func (c *Charge) Pack(b []byte) []byte {
	r := c.Rule
	flags := int64(0)
	if r.Closed {
		flags |= flagClosed
	}
	if c.Otherwise {
		flags |= flagOtherwise
	}
	b = binenc.Text(b, c.Table.Name)
	b = binenc.Text(b, c.Key.Bytes())
	b = binenc.Ints(b, int64(c.Mode), c.Cost, c.Floor, flags)
	b = binenc.Ints(b, int64(r.Kind), r.Limit, r.Spare, r.Period, r.Num, r.Den, r.Ceiling, int64(r.Calendar))
	if r.Calendar != algorithm.Epoch {
		b = binenc.Text(b, r.Zone.String())
	}
	return b
}

// Unpacker reads what Charge.Pack wrote. It caches time zones, so that a charge does not cost a
// read of the time zone database. The zero value is ready to use, and it is safe for concurrent
// use.
type Unpacker struct {
	mu    sync.Mutex
	zones map[string]*time.Location
}

// Charge reads the next packed charge from r. It reports false if the charge is malformed or out of
// range, since such a charge could fail a script call that other requests share.
func (u *Unpacker) Charge(r *binenc.Reader) (c Charge, ok bool) {
	c.Table = TableNamed(string(r.Text()))
	ok = c.Key.Restore(r.Text())
	c.Mode = Mode(r.Int())
	c.Cost = r.Int()
	c.Floor = r.Int()
	flags := r.Int()
	c.Otherwise = flags&flagOtherwise != 0
	c.Rule = &algorithm.Rule{
		Closed:   flags&flagClosed != 0,
		Kind:     algorithm.Kind(r.Int()),
		Limit:    r.Int(),
		Spare:    r.Int(),
		Period:   r.Int(),
		Num:      r.Int(),
		Den:      r.Int(),
		Ceiling:  r.Int(),
		Calendar: algorithm.Calendar(r.Int()),
	}
	if c.Rule.Calendar != algorithm.Epoch {
		c.Rule.Zone = u.zone(string(r.Text()))
	}
	inRange := min(c.Cost, c.Floor) >= 0 && max(c.Cost, c.Floor) <= algorithm.MaxAmount
	return c, ok && !r.Failed() && c.Rule.IsValid() && c.Mode <= Refund && inRange
}

// zone returns the time zone with that name, or nil if there is none.
func (u *Unpacker) zone(name string) *time.Location {
	const maxZones = 1024
	u.mu.Lock()
	defer u.mu.Unlock()
	zone := u.zones[name]
	if zone == nil {
		if u.zones == nil || len(u.zones) >= maxZones {
			u.zones = map[string]*time.Location{}
		}
		zone, _ = time.LoadLocation(name)
		u.zones[name] = zone
	}
	return zone
}
