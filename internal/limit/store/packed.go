package store

import (
	"sync"
	"time"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/limit/algorithm"
)

// Flags of a packed charge.
const (
	flagClosed = 1 << iota
	flagOtherwise
)

// Pack appends the charge, for a ticket or another region. It is stored data.
func (c *Charge) Pack(b []byte) []byte {
	r := c.Rule
	flags := int64(0)
	if r.Closed {
		flags |= flagClosed
	}
	if c.Otherwise {
		flags |= flagOtherwise
	}
	b = binenc.Text(binenc.Text(b, c.Table.Name), c.Key.Bytes())
	b = binenc.Ints(
		b,
		int64(c.Mode),
		c.Cost,
		c.Floor,
		flags,
		int64(r.Kind),
		r.Limit,
		r.Spare,
		r.Period,
		r.Num,
		r.Den,
		r.Ceiling,
		int64(r.Calendar),
	)
	if r.Calendar != algorithm.Epoch {
		b = binenc.Text(b, r.Zone.String())
	}
	return b
}

// Unpacker reads packed charges, and spares each a read of the time zone
// database. The zero value is usable.
type Unpacker struct {
	mu    sync.Mutex
	zones map[string]*time.Location
}

// Charge refuses one that could fail a script call that others share.
func (u *Unpacker) Charge(r *binenc.Reader) (c Charge, ok bool) {
	c.Table = TableNamed(string(r.Text()))
	ok = c.Key.Restore(r.Text())
	c.Mode, c.Cost, c.Floor = Mode(r.Int()), r.Int(), r.Int()
	flags := r.Int()
	c.Otherwise = flags&flagOtherwise != 0
	c.Rule = &algorithm.Rule{
		Closed: flags&flagClosed != 0, Kind: algorithm.Kind(r.Int()), Limit: r.Int(), Spare: r.Int(), Period: r.Int(),
		Num: r.Int(), Den: r.Int(), Ceiling: r.Int(), Calendar: algorithm.Calendar(r.Int()),
	}
	if c.Rule.Calendar != algorithm.Epoch {
		c.Rule.Zone = u.zone(string(r.Text()))
	}
	return c, ok && !r.Failed() && c.Rule.Plausible() && c.Mode <= Refund && min(c.Cost, c.Floor) >= 0 &&
		max(c.Cost, c.Floor) <= algorithm.MaxAmount
}

// zone returns nil for an unknown one.
func (u *Unpacker) zone(name string) *time.Location {
	const bound = 1024
	u.mu.Lock()
	defer u.mu.Unlock()
	zone := u.zones[name]
	if zone == nil {
		if u.zones == nil || len(u.zones) >= bound {
			u.zones = map[string]*time.Location{}
		}
		zone, _ = time.LoadLocation(name)
		u.zones[name] = zone
	}
	return zone
}
