package bench

import (
	"cmp"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/weirhq/weir/internal/testenv"
)

// peer is another product's server, on loopback and with its fastest settings.
type peer struct {
	*testenv.Process
	grpc, web string
	redis     []int
}

// startPeer gives nil if neither the variable nor the PATH has the program.
func startPeer(b *testing.B, variable, name string, settings func(p *peer) (arguments, variables []string)) *peer {
	program, err := exec.LookPath(cmp.Or(os.Getenv(variable), name))
	if err != nil && os.Getenv(variable) != "" {
		b.Fatal(err)
	} else if err != nil {
		b.Logf("%s is left out; set %s to its program", name, variable)
		return nil
	}
	p := &peer{grpc: testenv.FreeAddress(b), web: testenv.FreeAddress(b)}
	arguments, variables := settings(p)
	cmd := exec.Command(program, arguments...)
	cmd.Env = append([]string{"GOGC=1000"}, variables...)
	p.Process = testenv.Start(b, cmd)
	awaitListener(b, p.grpc)
	awaitListener(b, p.web)
	return p
}

func awaitListener(b *testing.B, address string) {
	testenv.Eventually(b, address+" to listen", func() bool {
		conn, err := new(net.Dialer).DialContext(b.Context(), "tcp", address)
		return err == nil && conn.Close() == nil
	})
}

func portOf(address string) string {
	_, port, _ := net.SplitHostPort(address)
	return port
}

// startRatelimit runs envoyproxy/ratelimit on a Redis of its own.
func startRatelimit(b *testing.B) *peer {
	return startPeer(b, "BENCH_RATELIMIT", "ratelimit", func(p *peer) (arguments, variables []string) {
		server := testenv.StartRedis(b)
		files, _ := filepath.Abs("testdata")
		p.redis = []int{server.Pid()}
		return nil, []string{
			"HOST=127.0.0.1", "GRPC_HOST=127.0.0.1", "DEBUG_HOST=127.0.0.1", "PORT=" + portOf(p.web), "GRPC_PORT=" + portOf(p.grpc), "DEBUG_PORT=" + portOf(testenv.FreeAddress(b)),
			"USE_STATSD=false", "DISABLE_STATS=true", "TRACING_ENABLED=false", "LOG_LEVEL=error",
			"RUNTIME_ROOT=" + files, "RUNTIME_APPDIRECTORY=envoy", "RUNTIME_WATCH_ROOT=false", "REDIS_SOCKET_TYPE=tcp", "REDIS_URL=" + server.Address, "REDIS_POOL_SIZE=1",
		}
	})
}

// startGubernator runs a cluster of one, so that no call is forwarded.
func startGubernator(b *testing.B) *peer {
	p := startPeer(b, "BENCH_GUBERNATOR", "gubernator", func(p *peer) (arguments, variables []string) {
		gossip := testenv.FreeAddress(b)
		return nil, []string{
			"GUBER_GRPC_ADDRESS=" + p.grpc, "GUBER_ADVERTISE_ADDRESS=" + p.grpc, "GUBER_HTTP_ADDRESS=" + p.web, "GUBER_CACHE_SIZE=1000000", "GUBER_LOG_LEVEL=error",
			"GUBER_MEMBERLIST_ADDRESS=" + gossip, "GUBER_MEMBERLIST_BIND_ADDRESS=" + gossip, "GUBER_MEMBERLIST_KNOWN_NODES=" + gossip,
			"OTEL_TRACES_EXPORTER=none", "OTEL_TRACES_SAMPLER=always_off",
		}
	})
	if p != nil {
		ask := newLeanClient(b, p.grpc, gubernatorMethod, isUnderLimit)
		testenv.Eventually(b, "Gubernator to find itself", func() bool { return ask.call(0, appendGubernatorCheck(nil, "ready", "ready", 0)) })
	}
	return p
}

const gubernatorMethod = "/pb.gubernator.V1/GetRateLimits"

// appendGubernatorCheck adds one to a GetRateLimitsReq.
func appendGubernatorCheck(message []byte, limit, key string, hits uint64) []byte {
	var check []byte
	for i, text := range []string{limit, key} {
		check = protowire.AppendString(protowire.AppendTag(check, protowire.Number(1+i), protowire.BytesType), text)
	}
	for i, n := range []uint64{hits, envoyAllowance, uint64(year.Milliseconds())} {
		check = protowire.AppendVarint(protowire.AppendTag(check, protowire.Number(3+i), protowire.VarintType), n)
	}
	return protowire.AppendBytes(protowire.AppendTag(message, 1, protowire.BytesType), check)
}

// eachRemaining reads a GetRateLimitsResp. An admission has no status, and so starts with its limit and what remains.
func eachRemaining(answer []byte, found func(uint64)) (admitted bool) {
	for ; len(answer) > 1; admitted = true {
		result, size := protowire.ConsumeBytes(answer[1:])
		if size < 0 || len(result) == 0 || result[0] != 2<<3 {
			return false
		}
		_, limitSize := protowire.ConsumeVarint(result[1:])
		remaining, _ := protowire.ConsumeVarint(result[2+limitSize:])
		found(remaining)
		answer = answer[1+size:]
	}
	return admitted
}

func isUnderLimit(answer []byte) bool { return eachRemaining(answer, func(uint64) {}) }

func (p *peer) asGubernator(b *testing.B, keys keySet, descriptors int) entrant {
	request := func(hits uint64, names ...string) (message []byte) {
		for _, name := range names {
			for _, limit := range descriptorKeys[:descriptors] {
				message = appendGubernatorCheck(message, limit, name, hits)
			}
		}
		return message
	}
	messages := make([][]byte, len(keys.names))
	for i, name := range keys.names {
		messages[i] = request(1, name)
	}
	return entrant{name: "gubernator", isPeer: true, server: p.Pid(), decide: newLeanClient(b, p.grpc, gubernatorMethod, isUnderLimit).sending(messages), audit: func(calls int64) {
		var used int64
		peek := newLeanClient(b, p.grpc, gubernatorMethod, func(answer []byte) bool {
			return eachRemaining(answer, func(remaining uint64) { used += envoyAllowance - int64(remaining) })
		})
		for some := range slices.Chunk(keys.names, 50) {
			peek.call(0, request(0, some...))
		}
		wantCounted(b, calls*int64(descriptors), used, 0)
	}}
}
