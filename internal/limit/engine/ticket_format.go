package engine

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"strings"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

// A ticket carries all that finishing needs, so any node can finish it under any
// later policy. It needs no signing key: the store knows it by the digest of its
// text, which has a random part, so a forged one finds no record. The checksum
// only tells a mangled ticket from an expired one.
const (
	ticketPrefix = "wt1_"
	// localPrefix marks one whose record only its issuer has.
	localPrefix = "wl1_"
	nonceSize   = 16
)

var errNotATicket = errors.New("the ticket is not one that Weir issued, or it was altered or cut short")

type ticket struct {
	charges []store.Charge
	terms   []chargeTerms
	// labels is nil if no report should count the finish.
	labels  *Labels
	isLocal bool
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
	if l := t.labels; l == nil {
		b = binenc.Ints(b, 0)
	} else {
		b = binenc.Text(binenc.Text(binenc.Ints(b, 1, l.Version, l.Canary), l.Tenant), l.Route)
	}
	for i := range t.charges {
		terms := &t.terms[i]
		b = t.charges[i].Pack(b)
		b = binenc.Ints(binenc.Text(b, terms.unit), int64(terms.decimals), int64(len(terms.countIf)))
		for _, statuses := range terms.countIf {
			b = binenc.Ints(b, int64(statuses.From), int64(statuses.To))
		}
	}
	id := idOf(b)
	b = binary.BigEndian.AppendUint32(b, crc32.ChecksumIEEE(b))
	if t.isLocal {
		return localPrefix + base64.RawURLEncoding.EncodeToString(b), id
	}
	return ticketPrefix + base64.RawURLEncoding.EncodeToString(b), id
}

// maxTicketCharges keeps a made-up ticket from holding Redis for long.
const maxTicketCharges = 1000

func (e *Engine) decodeTicket(text string) (t ticket, id store.TicketID, err error) {
	encoded, ok := strings.CutPrefix(text, ticketPrefix)
	if !ok {
		encoded, ok = strings.CutPrefix(text, localPrefix)
		t.isLocal = ok
	}
	b, err := base64.RawURLEncoding.Strict().DecodeString(encoded)
	if !ok || err != nil || len(b) < nonceSize+crc32.Size {
		return t, id, errNotATicket
	}
	body := b[:len(b)-crc32.Size]
	if crc32.ChecksumIEEE(body) != binary.BigEndian.Uint32(b[len(body):]) {
		return t, id, errNotATicket
	}
	r := binenc.NewReader(body[nonceSize:])
	if r.Int() != 0 {
		t.labels = &Labels{Version: r.Int(), Canary: r.Int(), Tenant: string(r.Text()), Route: string(r.Text())}
	}
	if r.Failed() {
		return ticket{}, id, errNotATicket
	}
	for r.More() {
		c, ok := e.unpacker.Charge(r)
		terms := chargeTerms{unit: string(r.Text()), decimals: int(r.Int())}
		for range r.Count() {
			terms.countIf = append(terms.countIf, policy.StatusRange{From: int(r.Int()), To: int(r.Int())})
		}
		if !ok || r.Failed() || terms.decimals < 0 || terms.decimals > amount.MaxDecimals ||
			len(t.charges) == maxTicketCharges {
			return ticket{}, id, errNotATicket
		}
		t.charges = append(t.charges, c)
		t.terms = append(t.terms, terms)
	}
	return t, idOf(body), nil
}
