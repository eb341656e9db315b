package wire

import (
	"bytes"
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/limit/decision"
)

func FuzzBody(f *testing.F) {
	f.Add(`{"attributes": {"a": "\u00e9", "n": 1.50, "b": true, "z": null}, "cost": {"tokens": 5e2}, "peek": false, "wait_ms": 30, "ticket": true}`)
	f.Add("\ufeff" + `{"checks": [{"cost": 2, "final": true, "loose_path": true}, {}]}`)
	f.Add(`{"ticket": "t", "used": {"usd": 0.01}, "status": 200, "latency_ms": 1.5, "outcome": "paid", "permits_only": true}`)
	f.Fuzz(func(t *testing.T, body string) {
		var d Decoder
		var r, again decision.Request
		_, _, finishErr := d.Finish(bytes.NewBufferString(body))
		batchErr := d.Batch(bytes.NewBufferString(body), func() *decision.Request { return &decision.Request{} })
		err := d.Check(bytes.NewBufferString(body), &r)
		if (err == nil || finishErr == nil || batchErr == nil) && !json.Valid([]byte(strings.TrimPrefix(body, "\ufeff"))) {
			t.Fatal("invalid JSON was taken")
		}
		if sent, tooLong := EncodeCheck(&r); err == nil && tooLong == nil {
			if err := d.Check(bytes.NewBuffer(sent), &again); err != nil || !slices.Equal(r.Attributes, again.Attributes) || !slices.Equal(r.Costs, again.Costs) {
				t.Fatalf("%+v came back as %+v: %v", r, again, err)
			}
		}
	})
}
