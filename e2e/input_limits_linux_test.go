package e2e

import (
	"bufio"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	descriptors "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/weirhq/weir/internal/testenv"
)

var tryLimits = flag.Bool("limits", false, "try the limits on input; not under the race detector")

const kib, mib = 1 << 10, 1 << 20

// capped has the kernel end the command at that much memory or processor time.
func capped(t *testing.T, dir string, memoryMiB, seconds int, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), "prlimit", append([]string{fmt.Sprint("--data=", memoryMiB*mib), fmt.Sprint("--cpu=", seconds), "weir"}, args...)...)
	cmd.Dir = dir
	return cmd
}

// content writes a file.
type content func(w io.Writer)

// upTo has as many lines as fit in size. Each has its number for the verb.
func upTo(size int, head, line string) content {
	return func(w io.Writer) {
		left := size - len(head)
		fmt.Fprint(w, head)
		for n := 0; left >= len(fmt.Sprintf(line, n)); n++ {
			written, _ := fmt.Fprintf(w, line, n)
			left -= written
		}
	}
}

func lines(count int, head, line string) content {
	return func(w io.Writer) {
		fmt.Fprint(w, head)
		for n := range count {
			fmt.Fprintf(w, line, n)
		}
	}
}

func repeated(head, part string, times int, tail string) content {
	return func(w io.Writer) {
		fmt.Fprint(w, head)
		for range times {
			fmt.Fprint(w, part)
		}
		fmt.Fprint(w, tail)
	}
}

func aliasBomb(w io.Writer) {
	fmt.Fprint(w, "limits:\n  - &a0 {name: a, rate: 1/s}\n")
	for n := range 30 {
		fmt.Fprintf(w, "  - &a%d [*a%d, *a%[2]d, *a%[2]d]\n", n+1, n)
	}
}

func TestInputLimitsOfFiles(t *testing.T) {
	if !*tryLimits {
		t.Skip("it is long: run make test-limits")
	}
	const (
		validate, lookup, replay = "validate input", "validate lookup.yaml", "replay --policy lookup-free.yaml input"
		upstreams, route         = "upstreams: {u: {url: 'http://127.0.0.1:1'}}\nroutes:\n", "  - {name: r%d, match: {path: /p%[1]d}, upstream: u}\n"
		limit, logLine           = "  - {name: l%d, match: {tenant: t%[1]d}, rate: 5/s}\n", `{"time": "2026-12-01T10:00:00Z", "user": "`
	)
	block := strings.Repeat("x", kib)
	p := startPlane(t)
	p.apply("lookup: {table: t, by: key}\nlimits: []")
	table := "table import t input --admin http://" + p.address + " --token " + rootToken
	for _, c := range []struct {
		name, command      string
		input              content
		memoryMiB, seconds int
		exitCode           int
		says               string
	}{
		{"a policy of 8 MiB", validate, upTo(8*mib, "limits:\n", limit), 2048, 30, 0, "l1000"},
		{"a policy past that", validate, repeated("", block, mib, ""), 256, 2, 1, "8 MiB"},
		{"aliases past that", validate, aliasBomb, 256, 2, 1, "8 MiB"},
		{"8 MiB of nesting", validate, repeated("limits: ", "[", 8*mib-8, ""), 512, 5, 1, "depth"},
		{"8 MiB of faults", validate, upTo(8*mib, "limits:\n", "  - {label: l%d}\n"), 2048, 30, 1, "label"},
		{"1,000 routes", validate, lines(1000, upstreams, route), 256, 2, 0, "r999"},
		{"8 MiB of routes", validate, upTo(8*mib, upstreams, route), 2048, 30, 1, "1000 routes"},
		{"an Envoy file of 8 MiB", validate, upTo(8*mib, "domain: d\ndescriptors:\n", "  - {key: k, value: v%d, rate_limit: {unit: day, requests_per_unit: 5}}\n"), 2048, 30, 0, "valid"},
		{"a lookup of 256 MiB", lookup, upTo(256*mib, "key,tenant,plan\n", "key-%032d,tenant-%[1]d,pro\n"), 4096, 60, 0, "valid"},
		{"a lookup past that", lookup, repeated("key,tenant\n", block, mib, ""), 1024, 3, 1, "256 MiB"},
		{"a log's line of 1 MiB", replay, repeated(logLine+`a", "pad": "`, "x", mib-len(logLine)-20, "\"}\n"), 256, 2, 0, "1 request"},
		{"a log's line past that", replay, repeated(logLine+"a\"}\n"+logLine, block, mib, "\"}\n"), 256, 5, 0, "1 MiB"},
		{"a CSV row past 100 lines", replay, lines(mib, "time,user\n2026-12-01T10:00:00Z,\"open\n", "2026-12-01T10:00:00Z,u%d\n"), 1024, 20, 0, "quote"},
		{"20 million requests to suggest from", "suggest input", lines(20_000_000, "time,user,n\n", "2026-12-01T10:00:00Z,u,%d\n"), 4096, 240, 0, "limits:"},
		{"a table past 64 cells", table, repeated("key", ",c", 64, "\n"), 256, 2, 1, "column"},
		{"a table past 64 MiB", table, repeated("key,tenant\n", block, mib, ""), 512, 2, 1, "64 MiB"},
		{"a table past 500,000 rows", table, lines(500_001, "key,tenant\n", "k%d,t\n"), 1024, 10, 1, "500"},
		{"a table of 500,000 rows", table, lines(500_000, "key,tenant\n", "k%d,t\n"), 1024, 10, 0, "500000"},
	} {
		t.Run(c.name, func(t *testing.T) {
			dir := t.TempDir()
			writeBytes(t, filepath.Join(dir, "lookup.yaml"), []byte("{lookup: {file: input, by: key}, limits: []}"))
			writeBytes(t, filepath.Join(dir, "lookup-free.yaml"), []byte("limits: [{name: a, per: user, rate: 5/s}]"))
			file := must(os.Create(filepath.Join(dir, "input")))(t)
			buffer := bufio.NewWriter(file)
			c.input(buffer)
			testenv.Equal(t, "writing", fmt.Sprint(buffer.Flush(), file.Close()), "<nil> <nil>")
			cmd := capped(t, dir, c.memoryMiB, c.seconds, strings.Fields(c.command)...)
			output, _ := cmd.CombinedOutput()
			if cmd.ProcessState.ExitCode() != c.exitCode || !strings.Contains(string(output), c.says) {
				t.Errorf("%v, and should say %q:\n%.600s", cmd.ProcessState, c.says, output)
			}
		})
	}
}

// endless is a body of no stated length.
type endless struct{}

func (endless) Read(b []byte) (int, error) { return copy(b, strings.Repeat(" ", len(b))), nil }

func TestInputLimitsOfRequests(t *testing.T) {
	if !*tryLimits {
		t.Skip("it is long: run make test-limits")
	}
	routes := `{name: jobs, match: {path: /jobs}, upstream: shop, queue: {rate: 5/s, max_body: 768KiB}}, {name: models, upstream: shop, llm: true}`
	n := watchNode(t, capped(t, t.TempDir(), 1024, 30, append(gatewayFlags(t, testenv.StartProvider(t).URL, routes),
		"serve", "--listen", "127.0.0.1:0", "--grpc-listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0", "--policy", testenv.File(t, "policy.yaml", "limits: [{name: all, per: a0, rate: 1M/s}]"))...))
	check, batch, jobs, chat := n.url+"/v1/check", n.url+"/v1/check/batch", n.listener("gateway")+"/jobs", n.listener("gateway")+"/v1/chat/completions"
	attributes := func(count, size int) string {
		var pairs []string
		for i := range count {
			pairs = append(pairs, fmt.Sprintf(`"a%d": %q`, i, strings.Repeat("v", size)))
		}
		return `{"attributes": {` + strings.Join(pairs, ",") + `}}`
	}
	padded := func(text string, size int) string { return text + strings.Repeat(" ", size-len(text)) }
	prompt := `{"model": "m", "messages": [{"role": "user", "content": "` + strings.Repeat("word ", 6*mib) + `"}]}`
	for _, c := range []struct {
		name, url, header, body string
		want                    int
	}{
		{"64 attributes of 4 KiB", check, "", attributes(64, 4*kib), 200},
		{"65 attributes", check, "", attributes(65, 1), 400},
		{"a value past 4 KiB", check, "", attributes(1, 4*kib+1), 400},
		{"a body of 1 MiB", check, "", padded("{}", mib), 200},
		{"a body past that", check, "", padded("{}", mib+1), 413},
		{"1 MiB of nesting", check, "", `{"cost": ` + strings.Repeat("[", mib-10), 400},
		{"1 MiB of digits", check, "", `{"cost": 1` + strings.Repeat("0", mib-20) + "}", 400},
		{"1,000 checks", batch, "", `{"checks": [{}` + strings.Repeat(",{}", 999) + "]}", 200},
		{"1 MiB of checks", batch, "", `{"checks": [{}` + strings.Repeat(",{}", mib/3-10) + "]}", 400},
		{"headers of 60 KiB", jobs, strings.Repeat("h", 60*kib), "", 202},
		{"headers past 64 KiB", jobs, strings.Repeat("h", 72*kib), "", 431},
		{"a job of 768 KiB", jobs, "", padded("", 768*kib), 202},
		{"a job past that", jobs, "", padded("", 768*kib+1), 413},
		{"a prompt of 32 MiB", chat, "", padded(prompt, 32*mib), 200},
		{"a prompt past that", chat, "", padded(prompt, 32*mib+1), 413},
		{"an endless check", check, "", "endless", 413},
		{"an endless job", jobs, "", "endless", 413},
		{"an endless prompt", chat, "", "endless", 413},
	} {
		t.Run(c.name, func(t *testing.T) {
			var body io.Reader = strings.NewReader(c.body)
			if c.body == "endless" {
				body = endless{}
			}
			request := must(http.NewRequestWithContext(t.Context(), http.MethodPost, c.url, body))(t)
			request.Header.Set("X-Pad", c.header)
			response, err := (&http.Client{Timeout: 5 * time.Second}).Do(request)
			if err != nil {
				t.Fatal(err)
			}
			defer response.Body.Close()
			testenv.Equal(t, "the status", response.StatusCode, c.want)
		})
	}
	for size, want := range map[int]codes.Code{mib - 100: codes.OK, mib: codes.ResourceExhausted} {
		entries := []*descriptors.RateLimitDescriptor_Entry{{Key: "a0", Value: strings.Repeat("v", size)}}
		_, err := rls.NewRateLimitServiceClient(n.dial(nil)).ShouldRateLimit(t.Context(), &rls.RateLimitRequest{Domain: "d", Descriptors: []*descriptors.RateLimitDescriptor{{Entries: entries}}})
		testenv.Equal(t, fmt.Sprint("a gRPC value of ", size), status.Code(err), want)
	}
	testenv.Equal(t, "the node's exit code", n.Stop(syscall.SIGTERM), 0)
}
