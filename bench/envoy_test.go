package bench

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/weirhq/weir/internal/testenv"
)

// envoyAllowance is that of testdata/envoy/bench.yaml.
const envoyAllowance = 4_000_000_000

const envoyMethod = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit"

// rawCodec keeps the load's own cost low, since it shares its cores with the servers.
type rawCodec struct{}

func (rawCodec) Name() string                  { return "proto" }
func (rawCodec) Marshal(v any) ([]byte, error) { return *v.(*[]byte), nil }

func (rawCodec) Unmarshal(data []byte, v any) error {
	*v.(*bool) = isOK(data)
	return nil
}

// isOK says whether an answer starts with an overall code of OK.
func isOK(answer []byte) bool {
	return bytes.HasPrefix(answer, []byte{1 << 3, byte(rls.RateLimitResponse_OK)})
}

// envoyLoad is one workload on one server, with counters that no earlier run used.
type envoyLoad struct {
	conn      *grpc.ClientConn
	requests  []*rls.RateLimitRequest
	latencies [callers][]time.Duration
}

func newEnvoyLoad(b *testing.B, address string, keys, descriptors int) *envoyLoad {
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy(),
		grpc.WithStaticStreamWindowSize(1<<20), grpc.WithStaticConnWindowSize(1<<20))
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { _ = conn.Close() })
	l, run := &envoyLoad{conn: conn}, rand.Text()[:6]
	for i := range keys {
		request := &rls.RateLimitRequest{Domain: "bench"}
		for _, key := range []string{"a", "b", "c"}[:descriptors] {
			request.Descriptors = append(request.Descriptors, &common.RateLimitDescriptor{Entries: []*common.RateLimitDescriptor_Entry{{Key: key, Value: fmt.Sprint(run, i)}}})
		}
		l.requests = append(l.requests, request)
	}
	return l
}

func (l *envoyLoad) contender(b *testing.B, client string) contender {
	encoded := make([][]byte, len(l.requests))
	for i, request := range l.requests {
		encoded[i], _ = proto.Marshal(request)
	}
	ctx, raw := b.Context(), grpc.ForceCodec(rawCodec{})
	call := func(_ int, message []byte) (ok bool) {
		return l.conn.Invoke(ctx, envoyMethod, &message, &ok, raw) == nil && ok
	}
	if client == "lean" {
		call = newLeanClient(b, l.conn.Target()).call
	}
	return func(caller, n int) bool {
		start := time.Now()
		ok := call(caller, encoded[n*7919%len(encoded)])
		l.latencies[caller] = append(l.latencies[caller], time.Since(start))
		return ok
	}
}

// p99 leaves out each caller's first eighth, in which the server warmed up.
func (l *envoyLoad) p99() float64 {
	var all []time.Duration
	for _, own := range l.latencies {
		all = append(all, own[len(own)/(rounds+1):]...)
	}
	return percentile99(all)
}

// audit asks the server what each counter has left.
func (l *envoyLoad) audit(b *testing.B, total int64) {
	var used int64
	for some := range slices.Chunk(l.requests, 200) {
		peek := &rls.RateLimitRequest{Domain: "bench"}
		for _, request := range some {
			for _, d := range request.Descriptors {
				peek.Descriptors = append(peek.Descriptors, &common.RateLimitDescriptor{Entries: d.Entries, HitsAddend: wrapperspb.UInt64(0)})
			}
		}
		response, err := rls.NewRateLimitServiceClient(l.conn).ShouldRateLimit(b.Context(), peek)
		if err != nil {
			b.Fatal(err)
		}
		for _, status := range response.Statuses {
			used += envoyAllowance - int64(status.LimitRemaining)
		}
	}
	if want := total * int64(len(l.requests[0].Descriptors)); used != want {
		b.Fatalf("%d hits were admitted, and the store counts %d", want, used)
	}
}

// BenchmarkEnvoy measures Weir beside any server of the protocol that BENCH_PEER
// names. That one must serve testdata/envoy from the Redis that BENCH_REDIS names.
func BenchmarkEnvoy(b *testing.B) {
	defer debug.SetGCPercent(debug.SetGCPercent(400))
	store, addresses := os.Getenv("BENCH_REDIS"), []string{testenv.FreeAddress(b)}
	if peer := os.Getenv("BENCH_PEER"); peer != "" && store == "" {
		b.Fatal("set BENCH_REDIS to the host and port of the peer's Redis")
	} else if peer != "" {
		addresses = append(addresses, peer)
	} else if store == "" {
		store = testenv.StartRedis(b).Address
	}
	node := testenv.Start(b, exec.Command(buildWeir(b), "serve", "--envoy-config", "testdata/envoy", "--store", "redis://"+store,
		"--store-timeout", "1s", "--grpc-listen", addresses[0], "--listen", "off", "--admin-listen", "off"))
	testenv.Eventually(b, "Weir to listen", func() bool { return strings.Contains(node.Output(), "listening") })

	for _, c := range []struct {
		client            string
		keys, descriptors int
	}{{"lean", 1, 1}, {"lean", manyKeys, 1}, {"lean", manyKeys, 3}, {"grpc-go", 1, 1}, {"grpc-go", manyKeys, 1}, {"grpc-go", manyKeys, 3}} {
		b.Run(fmt.Sprintf("client=%s/keys=%d/descriptors=%d", c.client, c.keys, c.descriptors), func(b *testing.B) {
			var loads []*envoyLoad
			var contenders []contender
			for i, address := range addresses {
				loads = append(loads, newEnvoyLoad(b, address, c.keys, c.descriptors))
				contenders = append(contenders, loads[i].contender(b, c.client))
			}
			results := race(b, callers, contenders...)
			for i, name := range []string{"weir", "peer"}[:len(loads)] {
				loads[i].audit(b, results[i].total)
				b.ReportMetric(median(results[i].rates), name+"/s")
				b.ReportMetric(loads[i].p99(), name+"-p99-ms")
			}
			if len(results) > 1 {
				b.ReportMetric(results[0].over(results[1]), "times-faster")
			}
		})
	}
}
