package tiers

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
)

func TestAJournalCutAnywhereForgetsNoWholeLine(t *testing.T) {
	path, keys := filepath.Join(t.TempDir(), "owed"), []string{"a", "", "line\nend \xff\"", "*"}
	d, _ := openOwedDeletes(path)
	var ends []int
	for _, key := range keys {
		info := must(t, d.add([]string{key}), path)
		ends = append(ends, len(info))
	}
	whole := must(t, nil, path)
	for size := len(journalHeader); size <= len(whole); size++ {
		must(t, os.WriteFile(path, whole[:size], 0o600), path)
		again, err := openOwedDeletes(path)
		must(t, err, path)
		for i, key := range keys {
			if ends[i] <= size && !again.has(key) || size == len(whole) && again.has("other") {
				t.Fatalf("cut at %d: %q", size, key)
			}
		}
	}
}

func must(t *testing.T, err error, path string) []byte {
	content, readErr := os.ReadFile(path)
	if err != nil || readErr != nil {
		t.Fatal(err, readErr)
	}
	return content
}

func TestADebtThatFailsAgainDuringItsRepaymentStays(t *testing.T) {
	d, _ := openOwedDeletes("")
	_ = d.add([]string{"a", "b"})
	d.retry(func(keys []string) error {
		if slices.Contains(keys, "a") {
			_ = d.add([]string{"a"})
		}
		return nil
	}, nil)
	if !d.has("a") || d.has("b") {
		t.Fatal(d.keys)
	}
}

func TestTooManyDebtsBecomeOneClearing(t *testing.T) {
	d, _ := openOwedDeletes("")
	for i := range 3000 {
		_ = d.add([]string{strings.Repeat("k", 4000) + strconv.Itoa(i)})
	}
	none := func([]string) error { return nil }
	d.retry(none, func() error { return errors.New("down") })
	if d.count.Load() != 1 || !d.has("any") {
		t.Fatal(d.count.Load())
	}
	d.retry(none, func() error { return nil })
	if d.has("any") {
		t.Fatal("it is still owed")
	}
}
