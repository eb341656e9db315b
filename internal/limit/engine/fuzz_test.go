package engine

import (
	"encoding/base64"
	"encoding/binary"
	"hash/crc32"
	"slices"
	"testing"

	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/limit/ticket"
)

// FuzzTicket gives each body its checksum, as anyone can.
func FuzzTicket(f *testing.F) {
	counters, _ := memory.Open(memory.Options{})
	defer counters.Close()
	e := New(Options{Store: counters, Policy: parse(f, `{name: a, concurrency: 9}, {name: b, rate: 9/s, count_if: {status: 401}}, {name: c, unit: usd, rate: 9/month, timezone: Asia/Shanghai}`)})
	c := &Call{Request: decision.Request{Costs: []amount.Cost{{Unit: "usd"}}}}
	if err := e.Decide(f.Context(), c); err != nil {
		f.Fatal(err)
	}
	issued, _ := base64.RawURLEncoding.DecodeString(c.Decision.Ticket[len(ticket.Prefix):])
	// Another nonce keeps the seed from being the ticket itself.
	f.Add(append(make([]byte, ticket.NonceSize), issued[ticket.NonceSize:len(issued)-crc32.Size]...))
	f.Fuzz(func(t *testing.T, body []byte) {
		text := ticket.Prefix + base64.RawURLEncoding.EncodeToString(binary.BigEndian.AppendUint32(slices.Clip(body), crc32.ChecksumIEEE(body)))
		_, renewErr := e.Renew(t.Context(), text)
		if _, err := e.Finish(t.Context(), text, decision.Usage{Status: 200, Used: []amount.Cost{{Unit: "usd", Amount: amount.Decimal{Digits: 1}}}}); err == nil || renewErr == nil {
			t.Fatal("a ticket that was never issued was taken")
		}
	})
}
