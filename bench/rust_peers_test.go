package bench

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/weirhq/weir/internal/testenv"
)

// startLimitador runs Limitador's server with a yearly limit for each descriptor, in memory or on a Redis of its own.
func startLimitador(b *testing.B, descriptors int, onRedis bool) *peer {
	limits := ""
	for i, key := range descriptorKeys[:descriptors] {
		limits += fmt.Sprintf("- {namespace: bench, max_value: %d, seconds: %.0f, conditions: [], variables: [\"descriptors[%d]['%s']\"]}\n", envoyAllowance, year.Seconds(), i, key)
	}
	return startPeer(b, "BENCH_LIMITADOR", "limitador-server", func(p *peer) (arguments, variables []string) {
		arguments = []string{"--rls-ip", "127.0.0.1", "--rls-port", portOf(p.grpc), "--http-ip", "127.0.0.1", "--http-port", portOf(p.web), testenv.File(b, "limits.yaml", limits)}
		if !onRedis {
			return append(arguments, "memory", "--cache", "1000000"), nil
		}
		server := testenv.StartRedis(b)
		p.redis = []int{server.Pid()}
		return append(arguments, "redis", server.URL()), nil
	})
}

func (p *peer) asLimitador(b *testing.B, name string, keys keySet, descriptors int) entrant {
	return entrant{name: name, isPeer: true, server: p.Pid(), redis: p.redis, decide: overGRPC(b, p.grpc, keys, descriptorKeys[:descriptors]...), audit: func(calls int64) {
		var counters []struct{ Remaining int64 }
		response, err := http.Get("http://" + p.web + "/counters/bench")
		if err != nil || json.NewDecoder(response.Body).Decode(&counters) != nil || response.Body.Close() != nil {
			b.Fatal("Limitador's counters could not be read: ", err)
		}
		var used int64
		for _, counter := range counters {
			used += envoyAllowance - counter.Remaining
		}
		// Limitador's checks are not atomic, so it is held only to counting nearly every call.
		wantCounted(b, calls*int64(descriptors), used, calls/100)
	}}
}

// startThrottlecrab runs throttlecrab's server, which counts in memory.
func startThrottlecrab(b *testing.B) *peer {
	return startPeer(b, "BENCH_THROTTLECRAB", "throttlecrab-server", func(p *peer) (arguments, variables []string) {
		return []string{
			"--grpc", "--grpc-host", "127.0.0.1", "--grpc-port", portOf(p.grpc), "--http", "--http-host", "127.0.0.1", "--http-port", portOf(p.web),
			"--store-capacity", "1000000", "--max-denied-keys", "0", "--log-level", "error",
		}, nil
	})
}

const throttlecrabMethod = "/throttlecrab.RateLimiter/Throttle"

// throttleRequest is a ThrottleRequest for a bucket like that of keySet.policy.
func throttleRequest(keys keySet, name string) []byte {
	message := protowire.AppendString(protowire.AppendTag(nil, 1, protowire.BytesType), name)
	for i, n := range []int{keys.allowance, keys.allowance, int(year.Seconds()), 1} {
		message = protowire.AppendVarint(protowire.AppendTag(message, protowire.Number(2+i), protowire.VarintType), uint64(n))
	}
	return message
}

// isAllowed says whether a ThrottleResponse starts with allowed set.
func isAllowed(answer []byte) bool { return bytes.HasPrefix(answer, []byte{1 << 3, 1}) }

func (p *peer) asThrottlecrab(b *testing.B, keys keySet) entrant {
	messages := make([][]byte, len(keys.names))
	for i, name := range keys.names {
		messages[i] = throttleRequest(keys, name)
	}
	decide := newLeanClient(b, p.grpc, throttlecrabMethod, isAllowed).sending(messages)
	return entrant{name: "throttlecrab", isPeer: true, server: p.Pid(), decide: decide, audit: p.auditThrottlecrab(b)}
}

func (p *peer) asThrottlecrabOverHTTP(b *testing.B, keys keySet, callers int) entrant {
	var bodies []string
	for _, name := range keys.names {
		bodies = append(bodies, fmt.Sprintf(`{"key": %q, "max_burst": %d, "count_per_period": %[2]d, "period": %.0f}`, name, keys.allowance, year.Seconds()))
	}
	return entrant{name: "throttlecrab", isPeer: true, server: p.Pid(), decide: posting(b, p.web, callers, "/throttle", bodies), audit: p.auditThrottlecrab(b)}
}

// auditThrottlecrab reads the server's own count of admissions, since its HTTP status is 200 for a denial too.
func (p *peer) auditThrottlecrab(b *testing.B) func(int64) {
	return func(calls int64) {
		response, err := http.Get("http://" + p.web + "/metrics")
		if err != nil {
			b.Fatal(err)
		}
		defer response.Body.Close()
		text, _ := io.ReadAll(response.Body)
		found := regexp.MustCompile(`(?m)^throttlecrab_requests_allowed (\d+)$`).FindSubmatch(text)
		if found == nil {
			b.Fatalf("throttlecrab's metrics have no count of admissions: %s", text)
		}
		allowed, _ := strconv.ParseInt(string(found[1]), 10, 64)
		wantCounted(b, calls, allowed, 0)
	}
}
