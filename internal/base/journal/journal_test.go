package journal

import (
	"iter"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const testHeader = "test 1\n"

// reopen gives the journal at the path, and the records of its frames joined by spaces.
func reopen(t *testing.T, path string) (*File, string, error) {
	t.Helper()
	var records []string
	f, err := Open(path, testHeader, func(frame Frame) bool {
		records = append(records, string(frame.Records))
		return true
	})
	if err == nil {
		t.Cleanup(func() { _ = f.Close() })
	}
	return f, strings.Join(records, " "), err
}

// saving offers one frame for the whole state, and one for what has changed.
func saving(state, change string) func(bool) iter.Seq[Frame] {
	return func(all bool) iter.Seq[Frame] {
		if all {
			return slices.Values([]Frame{{Records: []byte(state)}})
		}
		return slices.Values([]Frame{{Records: []byte(change)}})
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantRecords(t *testing.T, path, want string) {
	t.Helper()
	if _, got, err := reopen(t, path); err != nil || got != want {
		t.Errorf("the journal has %.60q, %v; want %.60q", got, err, want)
	}
}

func TestChangesFollowTheStateUntilTheyOutweighIt(t *testing.T) {
	path := filepath.Join(t.TempDir(), "journal")
	f, _, err := reopen(t, path)
	must(t, err)
	if f.Append(Frame{Records: []byte("early")}) == nil {
		t.Error("a change was appended to no state")
	}
	must(t, f.Save(saving("state", "unused")))
	must(t, f.Save(saving("unused", "first")))
	must(t, f.Append(Frame{Records: []byte("second")}))
	wantRecords(t, path, "state first second")

	must(t, f.Append(Frame{Records: make([]byte, 2*minRewrite)}))
	must(t, f.Save(saving("anew", "unused")))
	wantRecords(t, path, "anew")
}

func TestAFailedSaveKeepsTheFileAndIsMadeGood(t *testing.T) {
	path := filepath.Join(t.TempDir(), "journal")
	f, _, err := reopen(t, path)
	must(t, err)
	must(t, f.Save(saving("old", "unused")))
	must(t, f.Close())
	must(t, os.Mkdir(path+".new", 0o700))
	if f.Save(saving("lost", "unused")) == nil {
		t.Fatal("a save with no room for its file succeeded")
	}
	wantRecords(t, path, "old")
	must(t, os.Remove(path+".new"))
	must(t, f.Save(saving("new", "unused")))
	wantRecords(t, path, "new")
}

func TestOnlyAnUnfinishedLastFrameIsForgiven(t *testing.T) {
	path := filepath.Join(t.TempDir(), "journal")
	first := append([]byte(testHeader), Frame{Stamp: 1, Records: []byte("first")}.Encode()...)
	whole := slices.Concat(first, Frame{Stamp: 2, Records: []byte("second")}.Encode())
	for size := len(first); size < len(whole); size++ {
		must(t, os.WriteFile(path, whole[:size], 0o600))
		wantRecords(t, path, "first")
	}
	must(t, os.WriteFile(path, slices.Concat(whole, make([]byte, 100)), 0o600))
	wantRecords(t, path, "first second")
	for at := range whole {
		damaged := slices.Clone(whole)
		damaged[at] ^= 1
		must(t, os.WriteFile(path, damaged, 0o600))
		if _, got, err := reopen(t, path); err == nil {
			t.Errorf("with byte %d damaged, the journal has %q", at, got)
		}
	}
}

func TestZerosFromAPowerCutMayBeginAnywhere(t *testing.T) {
	path := filepath.Join(t.TempDir(), "journal")
	first := append([]byte(testHeader), Frame{Stamp: 1, Records: []byte("first")}.Encode()...)
	second := Frame{Stamp: 2, Records: []byte("second")}.Encode()
	for size := range second {
		must(t, os.WriteFile(path, slices.Concat(first, second[:size], make([]byte, 100)), 0o600))
		wantRecords(t, path, "first")
	}
}
