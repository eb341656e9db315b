package region

import (
	"slices"
	"testing"
)

func FuzzLedger(f *testing.F) {
	f.Add(ledger{{region: "eu", lent: 5, lentUntil: 9, round: 2}}.text())
	f.Fuzz(func(t *testing.T, text string) {
		if l := readLedger(text); !slices.Equal(l, readLedger(l.text())) || l.share(whole/2, 0) > whole {
			t.Fatalf("got %+v", l)
		}
	})
}
