package history

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"
)

func TestLoadReadsWhatSaveWrote(t *testing.T) {
	saved := &History{
		Setup:  Setup{Seed: 7, Sources: []int{0, 0}, Limits: map[string]Limit{"b": {Kind: Budget}}, Editions: []Edition{{Budget: 10}}},
		Calls:  []Call{{ID: 1, Op: Check, End: time.Second, Cost: 2, Outcome: OK, Editions: []int{0}}, {ID: 2, Op: Reset, Outcome: Unknown}},
		Faults: []Fault{{Kind: StoreFlushed, Start: 1, End: 2, Loses: true}},
		Events: []Event{{Name: "store_lost_data", Audited: true}},
	}
	path := filepath.Join(t.TempDir(), "history.jsonl")
	if err := saved.Save(path); err != nil {
		t.Fatal(err)
	}
	if loaded, err := Load(path); err != nil || !reflect.DeepEqual(loaded, saved) {
		t.Errorf("got %+v and %v, want %+v", loaded, err, saved)
	}
}

func TestLoadRefusesOtherFiles(t *testing.T) {
	for text, want := range map[string]string{"": "has no setup", "{}\n": ":1: the line is no", `{"call": {}}` + "\n{": ":2: "} {
		path := filepath.Join(t.TempDir(), "history.jsonl")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := Load(path); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}
