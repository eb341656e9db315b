package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
)

func TestDrill(t *testing.T) {
	dir := t.TempDir()
	for name, content := range map[string]string{"rows.csv": "key,tenant\nk,acme\n", "weir.yaml": `
lookup: {by: key, file: rows.csv, unknown: deny}
limits:
  - {name: fair, match: {path: /fair}, per: [tenant], rate: 5/min}
  - {name: open, match: {path: /open}, rate: 5/day, algorithm: token_bucket, on_store_failure: open}`} {
		expect(t, name, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600), nil)
	}
	cmd := command(t, dir, "drill", "--policy", "weir.yaml", "--strict", "--json", "--store-timeout", "1s", "--redis-server", testenv.Program(t, "redis-server"))
	output, _ := cmd.Output()
	var report struct {
		Scenarios []struct {
			Name   string
			Limits []struct {
				Verdict      string
				Over         int `json:"over_admitted"`
				FalseDenials int `json:"false_denials"`
			}
		}
	}
	expect(t, "the report", json.Unmarshal(output, &report), nil)
	var got string
	for _, s := range report.Scenarios {
		got += fmt.Sprintf("%s %s %s %v, ", s.Name, s.Limits[0].Verdict, s.Limits[1].Verdict, s.Limits[1].Over > 0)
	}
	expect(t, string(output), got, "burst pass pass false, outage pass fail true, empty_store pass fail true, hot_tenant pass fail false, ")
	expect(t, "the exit code", cmd.ProcessState.ExitCode(), 1)
}
