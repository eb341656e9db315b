package engine

import (
	"encoding/base64"
	"encoding/binary"
	"hash/crc32"
	"slices"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/store/memory"
)

// FuzzTicket gives each body its checksum, as anyone can.
func FuzzTicket(f *testing.F) {
	counters, _ := memory.Open(memory.Options{})
	defer counters.Close()
	e := New(Options{Store: counters, Policy: parse(f, `{name: a, concurrency: 9}, {name: b, rate: 9/s, count_if: {status: 401}}, {name: c, unit: usd, rate: 9/month, timezone: Asia/Shanghai}`)})
	c := &Call{Request: Request{Costs: []amount.Cost{{Unit: "usd"}}}}
	if err := e.Decide(f.Context(), c); err != nil {
		f.Fatal(err)
	}
	issued, _ := base64.RawURLEncoding.DecodeString(c.Decision.Ticket[len(ticketPrefix):])
	// Another nonce keeps the seed from being the ticket itself.
	f.Add(append(make([]byte, nonceSize), issued[nonceSize:len(issued)-crc32.Size]...))
	f.Fuzz(func(t *testing.T, body []byte) {
		text := ticketPrefix + base64.RawURLEncoding.EncodeToString(binary.BigEndian.AppendUint32(slices.Clip(body), crc32.ChecksumIEEE(body)))
		_, renewErr := e.Renew(t.Context(), text)
		if _, err := e.Finish(t.Context(), text, Usage{Status: 200, Used: []amount.Cost{{Unit: "usd", Amount: amount.Decimal{Digits: 1}}}}); err == nil || renewErr == nil {
			t.Fatal("a ticket that was never issued was taken")
		}
	})
}

func FuzzID(f *testing.F) {
	f.Add(`Weir-Decision-Id: "0663C35EAC4407CE9B365808B7DD7C59",`)
	f.Fuzz(func(t *testing.T, text string) {
		if id, err := ParseID(text); err == nil && !strings.Contains(strings.ToLower(text), id.String()) {
			t.Fatalf("%q is read as %s", text, id)
		}
	})
}
