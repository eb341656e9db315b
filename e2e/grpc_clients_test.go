package e2e

import (
	"encoding/binary"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/proto"

	"github.com/weirhq/weir/internal/testenv"
)

// withAndWithoutTLS runs a test against a node whose Envoy domain edge admits that many hits. With
// TLS, the node asks for a client certificate, and certificate has the paths of one and of its key.
func withAndWithoutTLS(t *testing.T, hits int, flags []string, test func(t *testing.T, n *node, certificate []string)) {
	for _, name := range []string{"plain", "TLS"} {
		t.Run(name, func(t *testing.T) {
			flags := append([]string{"--envoy-config", testenv.File(t, "edge.yaml", fmt.Sprintf(edgeFile, hits))}, flags...)
			var certificate []string
			if name == "TLS" {
				cert, key := testenv.Certificate(t)
				certificate = []string{cert, key}
				flags = append(flags, "--grpc-tls-cert", cert, "--grpc-tls-key", key, "--grpc-tls-client-ca", cert)
			}
			testenv.AvoidMidnight()
			test(t, startNode(t, t.TempDir(), flags...), certificate)
		})
	}
}

// runClient runs a program to its end, and returns its standard output.
func runClient(t *testing.T, program string, args ...string) string {
	t.Helper()
	var problems strings.Builder
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Stderr = &problems
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", program, err, output, &problems)
	}
	return string(output)
}

func TestPythonsGRPCClient(t *testing.T) {
	t.Parallel()
	python := testenv.Program(t, "python3-grpcio")
	withAndWithoutTLS(t, 100, []string{"--api-token", "secret", "--grpc-max-connection-age", "300ms"}, func(t *testing.T, n *node, certificate []string) {
		args := append([]string{filepath.Join("testdata", "grpc", "client.py"), n.address("grpc")}, certificate...)
		testenv.Equal(t, "the output", runClient(t, python, args...), `at once [('OK', 100), ('OVER_LIMIT', 200)]
large [('OK', 10)]
gzip [('OK', 1)]
too large [('RESOURCE_EXHAUSTED', 20)]
no token [('UNAUTHENTICATED', 1)]
no method [('UNIMPLEMENTED', 1)]
health 0801
watch 0801
reflection [True, True]
reconnecting ['OK']
`)
	})
}

// nghttp2Call returns the arguments with which nghttp and h2load call ShouldRateLimit.
func nghttp2Call(t *testing.T, n *node) []string {
	message := must(proto.Marshal(fromJSON(t, edgeRequest, &rls.RateLimitRequest{})))(t)
	body := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...)
	return []string{"-H", "content-type: application/grpc", "-H", "te: trailers", "-d", testenv.File(t, "body", string(body)), n.listener("grpc") + rls.RateLimitService_ShouldRateLimit_FullMethodName}
}

func TestNghttp(t *testing.T) {
	t.Parallel()
	nghttp := testenv.Program(t, "nghttp")
	withAndWithoutTLS(t, 10, nil, func(t *testing.T, n *node, certificate []string) {
		run := func(args ...string) string {
			if certificate != nil {
				args = append(args, "--cert", certificate[0], "--key", certificate[1])
			}
			return runClient(t, nghttp, append(args, "--timeout", "60")...)
		}
		call := nghttp2Call(t, n)
		for i, options := range []string{"", "--window-bits 1", "--header-table-size 0", "--padding 200", "--continuation", "--trailer checksum:1", "--no-content-length"} {
			body := run(append(strings.Fields(options), call...)...)
			var response rls.RateLimitResponse
			if len(body) < 5 || proto.Unmarshal([]byte(body[5:]), &response) != nil || len(response.Statuses) != 1 {
				t.Fatalf("with %q, got %q", options, body)
			}
			testenv.Prints(t, fmt.Sprint("OK ", 9-i), response.OverallCode, response.Statuses[0].LimitRemaining)
		}
		frames := run(append([]string{"--verbose", "--null-out", "--multiply", "20"}, call...)...)
		testenv.Prints(t, "20 0", strings.Count(frames, "grpc-status: 0\n"), strings.Count(frames, "RST_STREAM"))
		testenv.Equal(t, "a plain GET", run(n.listener("grpc")), "this port serves only gRPC, not \"\"\n")
	})
}

func TestH2load(t *testing.T) {
	t.Parallel()
	h2load := testenv.Program(t, "h2load")
	n := startNode(t, t.TempDir(), "--envoy-config", testenv.File(t, "edge.yaml", fmt.Sprintf(edgeFile, 10_000)))
	testenv.AvoidMidnight()
	for _, options := range []string{"--max-concurrent-streams 500", "--max-concurrent-streams 20 --window-bits 4 --connection-window-bits 16"} {
		report := runClient(t, h2load, append(strings.Fields(options+" --requests 3000 --clients 3 --connection-inactivity-timeout 60"), nghttp2Call(t, n)...)...)
		testenv.Equal(t, options, regexp.MustCompile(`\d+ succeeded.*`).FindString(report), "3000 succeeded, 0 failed, 0 errored, 0 timeout")
	}
	// h2load sees only HTTP's status, so the counter shows that each call was decided, and only once.
	response := must(rls.NewRateLimitServiceClient(n.dial(nil)).ShouldRateLimit(t.Context(), fromJSON(t, edgeRequest, &rls.RateLimitRequest{})))(t)
	testenv.Equal(t, "the hits that remain", response.Statuses[0].LimitRemaining, 10_000-6001)
}
