package e2e

import (
	"net/http"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/testenv"
)

func TestClientExamples(t *testing.T) {
	t.Parallel()
	for program, script := range map[string]string{"python3": "paced_client.py", "node": "paced-client.mjs"} {
		t.Run(program, func(t *testing.T) {
			t.Parallel()
			program := testenv.Program(t, program)
			n := startNode(t, t.TempDir(), "--policy", testenv.File(t, "p.yaml", `limits:
  - {name: paced, per: host, rate: 20/s, burst: 1}
  - {name: tally, rate: 100/365day, algorithm: sliding_log}`))
			var mu sync.Mutex
			calls := map[string][]time.Time{}
			api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				mu.Lock()
				defer mu.Unlock()
				name := r.Method + r.URL.Path
				calls[name] = append(calls[name], time.Now())
				if r.URL.Path == "/down" {
					w.WriteHeader(http.StatusBadGateway)
				} else if r.URL.Path == "/busy" && len(calls[name]) == 1 {
					w.Header().Set("Retry-After", "1")
					w.WriteHeader(http.StatusTooManyRequests)
				}
			}))
			defer api.Close()
			run := func(method, path, count, want string) []time.Time {
				output, _ := exec.CommandContext(t.Context(), program, filepath.Join("..", "examples", "clients", script), n.url, method, api.URL+path, count).CombinedOutput()
				testenv.Equal(t, method+path, strings.Join(strings.Fields(string(output)), " "), want)
				mu.Lock()
				defer mu.Unlock()
				return calls[method+path]
			}
			start := time.Now()
			paced := run("GET", "/", "5", "200 200 200 200 200")
			testenv.Equal(t, "five calls at 20/s take 200 ms", len(paced) == 5 && paced[4].Sub(start) >= 200*time.Millisecond, true)
			busy := run("GET", "/busy", "1", "200")
			testenv.Equal(t, "Retry-After is obeyed", len(busy) == 2 && busy[1].Sub(busy[0]) >= time.Second, true)
			testenv.Equal(t, "attempts of two POSTs", len(run("POST", "/down", "2", "502 502")), 2)
			testenv.Equal(t, "five GETs and a budget of ten retries", len(run("GET", "/down", "5", "502 502 502 502 502")), 15)
			testenv.Equal(t, "every attempt took a turn", n.check(`{"peek": true}`).Limits[1].Remaining.String(), "76")
		})
	}
}
