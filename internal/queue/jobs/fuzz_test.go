package jobs

import (
	"bytes"
	"testing"
)

func FuzzStored(f *testing.F) {
	f.Add((&record{key: token{1}, body: []byte("body")}).encode())
	f.Add(note{state: Dead, fault: "f", data: (&record{}).encode()}.encode())
	f.Add(claim{}.encode())
	f.Add((&Pause{By: "b"}).encode())
	f.Fuzz(func(t *testing.T, value []byte) {
		_, _ = decodeClaim(value)
		_, _ = decodePause(value)
		_, _, _ = decodeDead(value)
		if j, err := decodeRecord(value); err == nil {
			if again, err := decodeRecord(j.encode()); err != nil || again.ref != j.ref || !bytes.Equal(again.body, j.body) {
				t.Fatalf("%+v came back as %+v: %v", j, again, err)
			}
		}
		if n, err := decodeNote(value); err == nil {
			if again, err := decodeNote(n.encode()); err != nil || again.state != n.state || !bytes.Equal(again.data, n.data) {
				t.Fatalf("%+v came back as %+v: %v", n, again, err)
			}
		}
	})
}
