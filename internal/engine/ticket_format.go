package engine

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/algorithm"
	"github.com/weirhq/weir/internal/amount"
	"github.com/weirhq/weir/internal/pack"
	"github.com/weirhq/weir/internal/policy"
	"github.com/weirhq/weir/internal/store"
)

// A ticket carries all that finishing needs, so any node can finish it under any
// later policy. It needs no signing key: the store knows it by the digest of its
// text, which has a random part, so a forged one finds no record. The checksum
// only tells a mangled ticket from an expired one.
const (
	ticketPrefix = "wt1_"
	nonceSize    = 16
)

var errNotATicket = errors.New("the ticket is not one that Weir issued, or it was altered or cut short")

type ticket struct {
	charges []store.Charge
	terms   []chargeTerms
}

// chargeTerms is how a report of usage bears on one charge.
type chargeTerms struct {
	unit     string
	decimals int
	countIf  []policy.StatusRange
}

func idOf(body []byte) store.TicketID {
	sum := sha256.Sum256(body)
	return store.TicketID(sum[:])
}

func (t *ticket) encode() (string, store.TicketID) {
	b := make([]byte, nonceSize, 256)
	_, _ = rand.Read(b) // it never fails
	for i := range t.charges {
		c, terms := &t.charges[i], &t.terms[i]
		r := c.Rule
		var closed int64
		if r.Closed {
			closed = 1
		}
		b = pack.Text(pack.Text(b, c.Table.Name), c.Key.Bytes())
		b = pack.Ints(b, int64(c.Mode), c.Cost, int64(r.Kind), closed, r.Limit, r.Spare, r.Period, r.Num, r.Den, r.Ceiling, int64(r.Calendar))
		if r.Calendar != algorithm.Epoch {
			b = pack.Text(b, r.Zone.String())
		}
		b = pack.Ints(pack.Text(b, terms.unit), int64(terms.decimals), int64(len(terms.countIf)))
		for _, statuses := range terms.countIf {
			b = pack.Ints(b, int64(statuses.From), int64(statuses.To))
		}
	}
	id := idOf(b)
	b = binary.BigEndian.AppendUint32(b, crc32.ChecksumIEEE(b))
	return ticketPrefix + base64.RawURLEncoding.EncodeToString(b), id
}

// maxTicketCharges keeps a made-up ticket from holding Redis for long.
const maxTicketCharges = 1000

func (e *Engine) decodeTicket(text string) (t ticket, id store.TicketID, err error) {
	encoded, ok := strings.CutPrefix(text, ticketPrefix)
	b, err := base64.RawURLEncoding.Strict().DecodeString(encoded)
	if !ok || err != nil || len(b) < nonceSize+crc32.Size {
		return t, id, errNotATicket
	}
	body := b[:len(b)-crc32.Size]
	if crc32.ChecksumIEEE(body) != binary.BigEndian.Uint32(b[len(body):]) {
		return t, id, errNotATicket
	}
	for r := pack.NewReader(body[nonceSize:]); r.More(); {
		c := store.Charge{Table: store.TableNamed(string(r.Text()))}
		ok := c.Key.Restore(r.Text())
		c.Mode, c.Cost = store.Mode(r.Int()), r.Int()
		c.Rule = &algorithm.Rule{
			Kind: algorithm.Kind(r.Int()), Closed: r.Int() != 0, Limit: r.Int(), Spare: r.Int(), Period: r.Int(),
			Num: r.Int(), Den: r.Int(), Ceiling: r.Int(), Calendar: algorithm.Calendar(r.Int()),
		}
		if c.Rule.Calendar != algorithm.Epoch {
			c.Rule.Zone = e.zones.load(string(r.Text()))
			ok = ok && c.Rule.Zone != nil
		}
		terms := chargeTerms{unit: string(r.Text()), decimals: int(r.Int())}
		for range r.Count() {
			terms.countIf = append(terms.countIf, policy.StatusRange{From: int(r.Int()), To: int(r.Int())})
		}
		if !ok || r.Failed() || !plausible(&c, terms.decimals) || len(t.charges) == maxTicketCharges {
			return ticket{}, id, errNotATicket
		}
		t.charges, t.terms = append(t.charges, c), append(t.terms, terms)
	}
	return t, idOf(body), nil
}

// plausible keeps a made-up ticket from failing a script call that others share.
func plausible(c *store.Charge, decimals int) bool {
	r := c.Rule
	numbers := []int64{c.Cost, r.Limit, r.Spare, r.Period, r.Num, r.Den, r.Ceiling, int64(decimals)}
	return r.Kind >= algorithm.TokenBucket && r.Kind <= algorithm.Permits && r.Calendar <= algorithm.Month &&
		slices.Min(numbers) >= 0 && slices.Max(numbers) <= 2*algorithm.MaxAmount && decimals <= amount.MaxDecimals
}

// zoneCache spares each finish a read of the time zone database.
type zoneCache struct {
	mu    sync.Mutex
	zones map[string]*time.Location
}

// load returns nil for an unknown zone.
func (z *zoneCache) load(name string) *time.Location {
	const bound = 1024
	z.mu.Lock()
	defer z.mu.Unlock()
	zone := z.zones[name]
	if zone == nil {
		if z.zones == nil || len(z.zones) >= bound {
			z.zones = map[string]*time.Location{}
		}
		zone, _ = time.LoadLocation(name)
		z.zones[name] = zone
	}
	return zone
}
