package e2e

import (
	"bufio"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/internal/base/tlsconfig"
	"github.com/weirhq/weir/internal/testenv"
)

// certificateFor writes a certificate that has the name and no address, and is its own authority.
func certificateFor(t *testing.T, name string) (cert, key string) {
	private := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))(t)
	template := &x509.Certificate{
		DNSNames: []string{name}, NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
		IsCA: true, BasicConstraintsValid: true,
	}
	template.Subject.CommonName = name
	write := func(kind string, der []byte) string {
		return testenv.File(t, "file.pem", string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})))
	}
	cert = write("CERTIFICATE", must(x509.CreateCertificate(rand.Reader, template, template, private.Public(), private))(t))
	key = write("PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(private))(t))
	return cert, key
}

func tlsSettings(cert, key string) []string {
	return []string{"--tls-cert-file", cert, "--tls-key-file", key, "--tls-ca-cert-file", cert, "--tls-auth-clients", "no", "--tls-replication", "yes"}
}

func portIn(address string) string { return address[strings.LastIndex(address, ":")+1:] }

// askOverTLS runs a command on a server whose certificate is for localhost, and gives its answer.
func askOverTLS(t *testing.T, server *testenv.Redis, cert string, words ...string) string {
	config := must(tlsconfig.Client(cert, "", ""))(t)
	config.ServerName = "localhost"
	client := must(rueidis.NewClient(rueidis.ClientOption{InitAddress: []string{server.Address}, TLSConfig: config, ForceSingleClient: true, DisableCache: true}))(t)
	defer client.Close()
	return must(client.Do(t.Context(), client.B().Arbitrary(words[0]).Args(words[1:]...).Build()).ToString())(t)
}

// servesEverythingFrom has two nodes share counters, a cache and a queue's pace in the store.
func servesEverythingFrom(t *testing.T, store string) {
	var calls atomic.Int64
	origin := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { calls.Add(1) }))
	defer origin.Close()
	policy := testenv.File(t, "policy.yaml", `limits:
  - {name: user, match: {kind: check}, per: user, rate: 2/365day}
  - {name: all, match: {kind: check}, rate: 1000/365day}`)
	gateway := testenv.File(t, "gateway.yaml", `
upstreams: {origin: {url: '`+origin.URL+`'}}
routes:
  - {name: jobs, match: {path: /jobs}, upstream: origin, queue: {rate: 100/s}}
  - {name: pages, upstream: origin, cache: {ttl: 1h}}`)
	var nodes []*node
	for range 2 {
		nodes = append(nodes, startNode(t, t.TempDir(), "--store", store, "--policy", policy, "--gateway", gateway, "--gateway-listen", "127.0.0.1:0"))
	}
	for user := range 40 {
		for i := range 3 {
			answer := nodes[i%2].check(fmt.Sprintf(`{"attributes": {"kind": "check", "user": "u%d"}}`, user))
			testenv.Equal(t, "admitted", answer.Allowed, i < 2)
		}
	}
	for _, n := range nodes {
		testenv.Equal(t, "a page", statusOf(t, http.MethodGet, n.listener("gateway")+"/page", "", ""), http.StatusOK)
	}
	testenv.Equal(t, "calls to the origin", calls.Load(), 1)
	testenv.Equal(t, "a job", statusOf(t, http.MethodPost, nodes[0].listener("gateway")+"/jobs", "", "work"), http.StatusAccepted)
	testenv.Eventually(t, "the job's delivery", func() bool { return calls.Load() == 2 })
	for _, n := range nodes {
		testenv.Equal(t, "a failure was logged", strings.Contains(n.Output(), "_failing"), false)
	}
}

func TestTLSClusterThatAnnouncesAddresses(t *testing.T) {
	t.Parallel()
	cert, key := certificateFor(t, "localhost")
	var shards []*testenv.Redis
	for _, slots := range [][]string{{"0", "8191"}, {"8192", "16383"}} {
		bus := portIn(testenv.FreeAddress(t))
		shard := testenv.StartRedis(t, append(tlsSettings(cert, key), "--cluster-enabled", "yes", "--tls-cluster", "yes", "--cluster-port", bus, "--cluster-node-timeout", "60000")...)
		askOverTLS(t, shard, cert, "CLUSTER", "ADDSLOTSRANGE", slots[0], slots[1])
		for _, other := range shards {
			askOverTLS(t, other, cert, "CLUSTER", "MEET", "127.0.0.1", portIn(shard.Address), bus)
		}
		shards = append(shards, shard)
	}
	for _, shard := range shards {
		testenv.Eventually(t, "the Cluster to form", func() bool {
			return strings.Contains(askOverTLS(t, shard, cert, "CLUSTER", "INFO"), "cluster_state:ok")
		})
	}
	seed := "rediss+cluster://localhost:" + portIn(shards[0].Address)
	servesEverythingFrom(t, seed+"?ca="+cert)

	byAddress := "rediss+cluster://" + shards[0].Address + "?ca=" + cert
	testenv.Equal(t, "with server_name", startNode(t, t.TempDir(), "--store", byAddress+"&server_name=localhost").check(`{}`).Allowed, true)
	otherAuthority, _ := certificateFor(t, "localhost")
	for _, url := range []string{byAddress, byAddress + "&server_name=other.test", seed + "?ca=" + otherAuthority,
		"rediss+cluster://" + shards[0].Address + "?server_name=localhost&ca=" + otherAuthority} {
		contains(t, failToServe(t, t.TempDir(), "--store", url), "failed to verify certificate")
	}
}

func TestTLSSentinelThatAnnouncesAddresses(t *testing.T) {
	t.Parallel()
	cert, key := certificateFor(t, "localhost")
	primary, port := testenv.StartRedis(t, tlsSettings(cert, key)...), portIn(testenv.FreeAddress(t))
	config := testenv.File(t, "sentinel.conf", "bind 127.0.0.1\nport 0\nsentinel monitor main 127.0.0.1 "+portIn(primary.Address)+" 1\n")
	args := append([]string{config, "--sentinel", "--tls-port", port}, tlsSettings(cert, key)...)
	sentinel := testenv.Start(t, exec.Command(testenv.Program(t, "redis-server"), args...))
	testenv.Eventually(t, "Sentinel to start", func() bool { return strings.Contains(sentinel.Output(), "+monitor") })
	servesEverythingFrom(t, "rediss+sentinel://localhost:"+port+"/main?ca="+cert)
}

// startShardingProxy stands in front of a Redis as the endpoint of a sharded service does. It refuses
// a script whose keys have several hash tags, and answers CLUSTER commands with that refusal.
func startShardingProxy(t *testing.T, redis, refusal string) (address string) {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	t.Cleanup(func() { _ = listener.Close() })
	relay := func(client net.Conn) {
		defer client.Close()
		server, err := net.Dial("tcp", redis)
		if err != nil {
			return
		}
		defer server.Close()
		go func() { _, _ = io.Copy(client, server) }()
		for commands := bufio.NewReader(client); err == nil; {
			var words []string
			words, err = readRedisCommand(commands)
			if err != nil {
				return
			}
			// Redis itself gives each refusal, so that answers stay in order.
			refuse := func(text string) { words = []string{"EVAL", "return redis.error_reply(ARGV[1])", "0", text} }
			if name := strings.ToUpper(words[0]); name == "CLUSTER" {
				refuse(refusal)
			} else if strings.HasPrefix(name, "EVAL") && spansTags(words) {
				refuse("CROSSSLOT Keys in request don't hash to the same slot")
			}
			text := fmt.Appendf(nil, "*%d\r\n", len(words))
			for _, word := range words {
				text = fmt.Appendf(text, "$%d\r\n%s\r\n", len(word), word)
			}
			_, err = server.Write(text)
		}
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go relay(client)
		}
	}()
	return listener.Addr().String()
}

func readRedisCommand(r *bufio.Reader) (words []string, err error) {
	var count, size int
	if _, err := fmt.Fscanf(r, "*%d\n", &count); err != nil {
		return nil, err
	}
	for range count {
		if _, err := fmt.Fscanf(r, "$%d\n", &size); err != nil {
			return nil, err
		}
		word := make([]byte, size+len("\r\n"))
		if _, err := io.ReadFull(r, word); err != nil {
			return nil, err
		}
		words = append(words, string(word[:size]))
	}
	return words, nil
}

func spansTags(eval []string) bool {
	count, _ := strconv.Atoi(eval[2])
	var tags []string
	for _, key := range eval[3 : 3+count] {
		if _, rest, ok := strings.Cut(key, "{"); ok {
			key, _, _ = strings.Cut(rest, "}")
		}
		tags = append(tags, key)
	}
	return len(slices.Compact(tags)) > 1
}

func TestShardedRedisBehindOneEndpoint(t *testing.T) {
	t.Parallel()
	for _, refusal := range []string{"ERR command is not allowed", "ERR unknown command 'CLUSTER'", "ERR unsupported command"} {
		t.Run(refusal, func(t *testing.T) {
			t.Parallel()
			endpoint := startShardingProxy(t, testenv.StartRedis(t).Address, refusal)
			contains(t, failToServe(t, t.TempDir(), "--store", "redis://"+endpoint), "use redis+cluster://")
			servesEverythingFrom(t, "redis+cluster://"+endpoint)
		})
	}
}

func TestSeveralServersThatAreNoClusterAreRefused(t *testing.T) {
	t.Parallel()
	url := "redis+cluster://" + testenv.StartRedis(t).Address + "," + testenv.StartRedis(t).Address
	contains(t, failToServe(t, t.TempDir(), "--store", url), "several hosts must be a Cluster")
}
