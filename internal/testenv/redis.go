package testenv

import (
	"cmp"
	"context"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/redis/rueidis"
)

// Redis is a running Redis server. Restart must not run concurrently with its other methods.
type Redis struct {
	*Process
	Address  string
	password string
}

// StartRedis starts redis-server, or the program that WEIR_TEST_REDIS_SERVER names, and blocks
// until it accepts connections. The settings are extra arguments. With --tls-cert-file among them,
// the server speaks only TLS.
func StartRedis(tb testing.TB, settings ...string) *Redis {
	tb.Helper()
	// Another test may take the port first.
	for range 5 {
		if r := StartRedisAt(tb, FreeAddress(tb), settings...); !r.Exited() {
			return r
		}
	}
	tb.Fatal("Redis did not start")
	return nil
}

// StartRedisAt is like StartRedis, but listens on the given address. If the server cannot start,
// the test goes on, and the result's Exited reports true.
func StartRedisAt(tb testing.TB, address string, settings ...string) *Redis {
	tb.Helper()
	host, port, _ := net.SplitHostPort(address)
	args := []string{"--bind", host, "--save", "", "--dir", tb.TempDir(), "--port", port}
	if slices.Contains(settings, "--tls-cert-file") {
		args = append(args, "--port", "0", "--tls-port", port)
	}
	r := &Redis{Process: Start(tb, exec.Command(redisProgram(tb), append(args, settings...)...)), Address: address}
	r.awaitStart(tb)
	return r
}

// onValkey is a test whose servers are Valkey's.
type onValkey struct{ testing.TB }

// OnValkey returns tb in a form for which this package starts valkey-server in place of redis-server,
// for a test that needs a newer server than Debian's. WEIR_TEST_REDIS_SERVER still comes first.
func OnValkey(tb testing.TB) testing.TB { return onValkey{tb} }

func redisProgram(tb testing.TB) string {
	program := "redis-server"
	if _, ok := tb.(onValkey); ok {
		program = "valkey-server"
	}
	return Program(tb, cmp.Or(os.Getenv("WEIR_TEST_REDIS_SERVER"), program))
}

func (r *Redis) awaitStart(tb testing.TB) {
	tb.Helper()
	Eventually(tb, "Redis to start", func() bool {
		return r.Exited() || strings.Contains(r.Output(), "Ready to accept connections")
	})
}

// URL returns the server's address as a redis:// URL.
func (r *Redis) URL() string { return "redis://" + r.Address }

// Do runs a command on a new connection and returns the reply. An error reply fails the test.
func (r *Redis) Do(tb testing.TB, command ...string) rueidis.RedisResult {
	tb.Helper()
	result := r.Try(tb, command...)
	if err := result.Error(); err != nil && !rueidis.IsRedisNil(err) {
		tb.Fatalf("%v: %v", command, err)
	}
	return result
}

// Try is like Do, but returns an error reply too.
func (r *Redis) Try(tb testing.TB, command ...string) rueidis.RedisResult {
	tb.Helper()
	client, err := rueidis.NewClient(rueidis.ClientOption{
		InitAddress: []string{r.Address}, Password: r.password, ForceSingleClient: true, DisableCache: true,
		ReadBufferEachConn: 4096, WriteBufferEachConn: 4096,
	})
	if err != nil {
		tb.Fatal(err)
	}
	defer client.Close()
	return client.Do(context.Background(), client.B().Arbitrary(command[0]).Args(command[1:]...).Build())
}
