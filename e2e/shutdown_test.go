package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/testenv"
)

func TestAStreamMayFinishWithinTheShutdownGrace(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		flags []string
		want  string
	}{
		"by default":    {nil, "first last <nil>"},
		"a short grace": {[]string{"--shutdown-grace", "1s"}, "first  unexpected EOF"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			backend := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				fmt.Fprint(w, "first ")
				_ = http.NewResponseController(w).Flush()
				select {
				case <-time.After(13 * time.Second):
					fmt.Fprint(w, "last")
				case <-r.Context().Done():
				}
			}))
			defer backend.Close()
			n := startNode(t, t.TempDir(), append(gatewayFlags(t, backend.URL, "{upstream: shop}"), c.flags...)...)
			response, err := http.Get(n.listener("gateway"))
			if err != nil {
				t.Fatal(err)
			}
			defer response.Body.Close()
			n.Signal(syscall.SIGTERM)
			body, err := io.ReadAll(response.Body)
			testenv.Equal(t, "the stream", fmt.Sprint(string(body), " ", err), c.want)
			testenv.Eventually(t, "the node to end", n.Exited)
			testenv.Equal(t, "the exit code", n.Stop(os.Kill), 0)
		})
	}
}

func TestACallThatTheClientSawEndOutlivesAKill(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	flags := gatewayFlags(t, testenv.StartProvider(t).URL, "{upstream: shop, llm: true}")
	n := startNode(t, dir, flags...)
	for _, stream := range []bool{false, true, false} {
		body := fmt.Sprintf(`{"model": "m", "stream": %v, "messages": [{"role": "user", "content": "hello"}]}`, stream)
		response, err := http.Post(n.listener("gateway")+"/v1/chat/completions", "application/json", strings.NewReader(body))
		if err != nil {
			t.Fatal(err)
		}
		_, err = io.Copy(io.Discard, response.Body)
		testenv.Equal(t, "reading the answer", err, nil)
		testenv.Equal(t, "closing it", response.Body.Close(), nil)
	}
	n.Stop(os.Kill)

	startNode(t, dir, flags...)
	testenv.Eventually(t, "all three calls in weir usage", func() bool {
		var report control.UsageReport
		output := must(command(t, dir, "usage", "--since", "2h", "--json").Output())(t)
		testenv.Equal(t, "reading the report", json.Unmarshal(output, &report), nil)
		return len(report.Rows) == 1 && report.Rows[0].Calls == 3
	})
}
