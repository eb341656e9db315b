package tiers

import (
	"testing"

	"github.com/weirhq/weir/internal/testenv"
)

func FuzzJournal(f *testing.F) {
	f.Add("\"a\\x00\"\n*\n\"cut")
	f.Fuzz(func(t *testing.T, lines string) {
		d, err := openOwedDeletes(testenv.File(t, "journal", journalHeader+lines))
		if err != nil || (d.count.Load() == 0) != (lines == "") {
			t.Fatalf("a line owes nothing: %v", err)
		}
	})
}
