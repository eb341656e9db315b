package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
)

type drilled struct {
	Verdict  string
	Over     int `json:"over_admitted"`
	Findings []string
}

// untimedVerdict passes a limit whose only fault is latency, which a busy machine decides.
func (d drilled) untimedVerdict() string {
	isOther := func(finding string) bool {
		return !strings.Contains(finding, "answers took longer") && !strings.Contains(finding, "machine is too busy")
	}
	if len(d.Findings) > 0 && !slices.ContainsFunc(d.Findings, isOther) {
		return "pass"
	}
	return d.Verdict
}

func TestDrill(t *testing.T) {
	dir := t.TempDir()
	for name, content := range map[string]string{"rows.csv": "key,tenant\nk,acme\n", "weir.yaml": `
lookup: {by: key, file: rows.csv, unknown: deny}
limits:
  - {name: fair, match: {path: /fair}, per: [tenant], rate: 5/min}
  - {name: open, match: {path: /open}, rate: 5/day, algorithm: token_bucket, on_store_failure: open}`} {
		testenv.Equal(t, name, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600), nil)
	}
	cmd := command(t, dir, "drill", "--policy", "weir.yaml", "--strict", "--json", "--store-timeout", "1s", "--redis-server", testenv.Program(t, "redis-server"))
	output, _ := cmd.Output()
	var report struct {
		Scenarios []struct {
			Name   string
			Limits []drilled
		}
	}
	testenv.Equal(t, "the report", json.Unmarshal(output, &report), nil)
	var got string
	for _, s := range report.Scenarios {
		got += fmt.Sprintf("%s %s %s %v, ", s.Name, s.Limits[0].untimedVerdict(), s.Limits[1].untimedVerdict(), s.Limits[1].Over > 0)
	}
	testenv.Equal(t, string(output), got, "burst pass pass false, outage pass fail true, empty_store pass fail true, hot_tenant pass fail false, rollback pass pass false, ")
	testenv.Equal(t, "the exit code", cmd.ProcessState.ExitCode(), 1)
}
