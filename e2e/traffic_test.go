package e2e

import (
	"cmp"
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/internal/tools/replay"
)

// TestRealTraffic needs logs that may not be passed on, with the counts that an
// exact-fraction model gives for them.
func TestRealTraffic(t *testing.T) {
	t.Parallel()
	expected := testenv.Data(t, "expected.json")
	content, err := os.ReadFile(expected)
	if err != nil {
		t.Fatal(err)
	}
	var cases []struct {
		Log    string
		Args   []string
		Policy json.RawMessage
		Expect struct {
			Requests, Allowed, Denied int64
			ByLimit                   map[string]int64 `json:"denied_by_limit"`
		}
	}
	if err := json.Unmarshal(content, &cases); err != nil || len(cases) == 0 {
		t.Fatalf("no cases: %v", err)
	}
	for _, c := range cases {
		args := append([]string{"replay", "--json", "--policy", testenv.File(t, "policy.json", string(c.Policy)), c.Log}, c.Args...)
		output, err := command(t, filepath.Dir(expected), args...).Output()
		var got replay.Report
		if err := cmp.Or(err, json.Unmarshal(output, &got)); err != nil {
			t.Fatalf("%v: %s", err, output)
		}
		byLimit := map[string]int64{}
		for _, l := range got.Limits {
			byLimit[l.Name] = l.Denied
		}
		want := c.Expect
		if got.Requests != want.Requests || got.Allowed != want.Allowed || got.Denied != want.Denied || got.Skipped != 0 || !maps.Equal(byLimit, want.ByLimit) {
			t.Errorf("%s with %s: got %s, want %+v", c.Log, c.Policy, output, want)
		}
	}
}
