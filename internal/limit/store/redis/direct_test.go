package redis

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/testenv"
)

// awaitDirect blocks until many batches in a row are answered without the Redis client.
func awaitDirect(t *testing.T, s *Store, seen *spy, next func() []*store.Step) {
	t.Helper()
	testenv.Eventually(t, "calls on the direct connection", func() bool {
		before := seen.calls.Load()
		for range 10 {
			steps := next()
			s.ApplyEach(t.Context(), steps)
			if steps[0].Err != nil || seen.calls.Load() != before {
				return false
			}
		}
		return true
	})
}

func anyStep() []*store.Step { return []*store.Step{step(algorithm.TokenBucket, 1000, time.Hour, -1)} }

// openDirect returns a store that has its direct connection and sends no heartbeats, so that each of
// the test's calls finds the route idle.
func openDirect(t *testing.T, options Options) (*Store, *spy) {
	t.Helper()
	s := open(t, options)
	testenv.Eventually(t, "a client", func() bool { return s.connection.current.Load() != nil && s.Health().Down == nil })
	seen := spyOn(s)
	awaitDirect(t, s, seen, anyStep)
	stopBackground(s)
	s.stopped = t.Context() // The store can still make a direct connection.
	awaitDirect(t, s, seen, anyStep)
	return s, seen
}

// startTLS returns a server that speaks only TLS, and its URL.
func startTLS(t *testing.T) (*testenv.Redis, string) {
	cert, key := testenv.Certificate(t)
	server := testenv.StartRedis(t, "--tls-cert-file", cert, "--tls-key-file", key, "--tls-ca-cert-file", cert)
	return server, "rediss://" + server.Address + "?ca=" + cert + "&cert=" + cert + "&key=" + key
}

func TestALoneCallerUsesTheDirectConnection(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*testing.T) string{
		"Plain":    func(t *testing.T) string { return testenv.StartRedis(t).URL() },
		"Sentinel": func(t *testing.T) string { return testenv.StartSentinel(t).URL },
		"Cluster":  func(t *testing.T) string { return testenv.StartCluster(t, false).URL },
		"TLS": func(t *testing.T) string {
			_, url := startTLS(t)
			return url
		},
		"Unix": func(t *testing.T) string {
			// The name of t.TempDir can be too long for a socket.
			folder := testenv.Must[string](t)(os.MkdirTemp("", "weir"))
			t.Cleanup(func() { os.RemoveAll(folder) })
			testenv.StartRedis(t, "--unixsocket", filepath.Join(folder, "redis"))
			return "unix://" + filepath.Join(folder, "redis")
		},
		"Password": func(t *testing.T) string {
			return "redis://:secret@" + testenv.StartRedis(t, "--requirepass", "secret").Address
		},
		"UserAndDatabase": func(t *testing.T) string {
			server := testenv.StartRedis(t, strings.Fields("--requirepass other --user limiter on >pass "+aclRules)...)
			return "redis://limiter:pass@" + server.Address + "/3"
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := open(t, Options{URL: start(t)})
			seen, lane := spyOn(s), s.laneOfStep(anyStep()[0])
			awaitDirect(t, s, seen, anyStep)
			wantLeft(t, s, 999, stepsIn(lane))
			// The client must find the same counter.
			forbidDirect(t, s)
			wantLeft(t, s, 998, stepsIn(lane))
		})
	}
}

func TestACallerLeavesAFrozenRedis(t *testing.T) {
	t.Parallel()
	for _, cause := range []string{"Cancel", "CancelOverTLS", "Deadline", "Timeout"} {
		t.Run(cause, func(t *testing.T) {
			t.Parallel()
			var server *testenv.Redis
			options := Options{Timeout: time.Minute}
			if cause == "CancelOverTLS" {
				server, options.URL = startTLS(t)
			} else {
				server = testenv.StartRedis(t)
				options.URL = server.URL()
			}
			if cause == "Timeout" {
				options.Timeout = time.Second
			}
			s, seen := openDirect(t, options)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			freeze(t, server)
			if cause == "Deadline" {
				ctx, cancel = context.WithTimeout(ctx, 500*time.Millisecond)
				defer cancel()
			}
			before, result := seen.calls.Load(), make(chan error, 1)
			go func() { result <- s.Apply(ctx, stepsIn(0)[0]) }()
			if strings.HasPrefix(cause, "Cancel") {
				awaitInFlight(t, s.routes[0], func(b *batch) bool { return b.direct.Load() != nil })
				cancel()
			}
			select {
			case err := <-result:
				if err == nil || errors.Is(err, store.ErrNotApplied) {
					t.Fatalf("got %v", err)
				}
			case <-time.After(time.Minute / 2):
				t.Fatal("the caller is still waiting")
			}
			testenv.Equal(t, "calls through the client", seen.calls.Load(), before)

			server.Signal(syscall.SIGCONT)
			peek := func(lane int) int64 {
				next := stepsIn(lane)[0]
				next.Charges[0].Mode = store.Peek
				testenv.Eventually(t, "an answer", func() bool { return s.Apply(t.Context(), next) == nil })
				return next.Charges[0].Outcome.Remaining
			}
			other := step(algorithm.TokenBucket, 7, time.Hour, -2)
			other.Charges[0].Cost = 8
			if s.Apply(t.Context(), other) == nil {
				testenv.Equal(t, "what another counter has left", other.Charges[0].Outcome.Remaining, 7)
			}
			testenv.Eventually(t, "the late charge", func() bool { return peek(0) < 1000 })
			awaitDirect(t, s, seen, anyStep)
			testenv.Prints(t, "999 1000", peek(0), peek(1))
		})
	}
}

// freeze stops the server's process, and blocks until it has stopped.
func freeze(t *testing.T, server *testenv.Redis) {
	t.Helper()
	server.Signal(syscall.SIGSTOP)
	testenv.Eventually(t, "Redis to stop", func() bool {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", server.Pid()))
		return err != nil || strings.Contains(string(status), ") T ") // Only Linux has the file.
	})
}

// Each call has a counter and a cost of its own, so another call's reply would show.
func TestCallersThatLeaveAtAnyMomentMixUpNoReply(t *testing.T) {
	t.Parallel()
	s, _ := openDirect(t, Options{URL: testenv.StartRedis(t).URL()})
	const calls = 600
	next := func(key int, cost int64) *store.Step {
		next := step(algorithm.TokenBucket, 10_000, 100_000*time.Hour, key)
		next.Charges[0].Cost = cost
		return next
	}
	var steps []*store.Step
	for key := range calls {
		steps = append(steps, next(key, int64(key)+2))
	}
	s.ApplyEach(t.Context(), steps)
	random := rand.New(rand.NewPCG(1, 2))
	errs := make([]error, calls)
	for key := range calls {
		ctx, cancel := context.WithCancel(t.Context())
		timer := time.AfterFunc(time.Duration(random.IntN(150))*time.Microsecond, cancel)
		call := next(key, 1)
		errs[key] = s.Apply(ctx, call)
		if left := call.Charges[0].Outcome.Remaining; errs[key] == nil && left != int64(10_000-key-3) {
			t.Fatalf("call %d left %d", key, left)
		}
		timer.Stop()
		cancel()
		if key%2 == 0 {
			admits(t, s, anyStep()[0]) // This waits for the route to be idle again.
		}
	}
	for _, peek := range steps {
		peek.Charges[0].Mode = store.Peek
	}
	s.ApplyEach(t.Context(), steps)
	for key, err := range errs {
		charged := int64(10_000-key-2) - steps[key].Charges[0].Outcome.Remaining
		if charged > 1 || err == nil && charged != 1 || errors.Is(err, store.ErrNotApplied) && charged != 0 {
			t.Errorf("call %d was charged %d times, and got %v", key, charged, err)
		}
	}
}

func TestTroubleWhileIdleFailsNoCall(t *testing.T) {
	t.Parallel()
	for name, trouble := range map[string]func(*testing.T, *testenv.Redis, *Store){
		"KillDirect": func(t *testing.T, server *testenv.Redis, s *Store) {
			server.Do(t, "CLIENT", "KILL", s.routes[0].line.conn.Load().plain.LocalAddr().String())
		},
		"KillAll":     func(t *testing.T, server *testenv.Redis, _ *Store) { server.Do(t, "CLIENT", "KILL", "TYPE", "normal") },
		"ScriptFlush": func(t *testing.T, server *testenv.Redis, _ *Store) { server.Do(t, "SCRIPT", "FLUSH") },
		"Restart": func(t *testing.T, server *testenv.Redis, _ *Store) {
			server.Do(t, "SAVE")
			server.Restart(t)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := testenv.StartRedis(t)
			s, seen := openDirect(t, Options{URL: server.URL()})
			wantLeft(t, s, 999, stepsIn(0))
			trouble(t, server, s)
			client := *s.connection.current.Load()
			testenv.Eventually(t, "the client to notice", func() bool { return client.Do(t.Context(), client.B().Ping().Build()).Error() == nil })
			wantLeft(t, s, 998, stepsIn(0))
			awaitDirect(t, s, seen, anyStep)
			wantLeft(t, s, 997, stepsIn(0))
		})
	}
}

func TestARefusalOnTheDirectConnectionIsNotApplied(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	s, _ := openDirect(t, Options{URL: server.URL()})
	server.Do(t, "CONFIG", "SET", "maxmemory", "1")
	if err := s.Apply(t.Context(), stepsIn(0)[0]); !errors.Is(err, store.ErrNotApplied) || !strings.Contains(err.Error(), "OOM") {
		t.Errorf("got %v", err)
	}
}

func TestNothingGoesToTheOldPrimary(t *testing.T) {
	t.Parallel()
	d := testenv.StartSentinel(t)
	s, seen := openDirect(t, Options{URL: d.URL})
	// The old primary goes on taking writes for some seconds after a failover that was asked for.
	testenv.Eventually(t, "Sentinel to know the replica", func() bool {
		return strings.Contains(fmt.Sprint(d.Sentinel.Do(t, "SENTINEL", "REPLICAS", "main").ToAny()), "master-link-status:ok")
	})
	d.Sentinel.Do(t, "SENTINEL", "FAILOVER", "main")
	testenv.Eventually(t, "the client to follow", func() bool { return (*s.connection.current.Load()).Nodes()[d.Replica.Address] != nil })
	wantLeft(t, s, 999, stepsIn(0))
	awaitDirect(t, s, seen, anyStep)
	wantLeft(t, s, 998, stepsIn(0))
	wantLeft(t, open(t, Options{URL: d.Replica.URL()}), 997, stepsIn(0))
}

// This test counts the goroutines of the whole process, so it is not parallel.
func TestCloseLeavesNothingBehind(t *testing.T) {
	server := testenv.StartRedis(t)
	goroutines := runtime.NumGoroutine()
	options := Options{URL: server.URL(), Timeout: time.Hour}
	idle, _ := openDirect(t, options)
	waiting, _ := openDirect(t, options)
	left, _ := openDirect(t, options)
	dialling, _ := openDirect(t, options)
	dialling.stopped, dialling.stop = context.WithCancel(t.Context())
	dialling.routes[0].dropDirect()
	dialling.routes[0].line.dialledAt = time.Time{}
	stores := []*Store{idle, waiting, left, dialling, open(t, options)}

	freeze(t, server)
	var pending atomic.Int64
	inBackground := func(work func()) {
		pending.Add(1)
		go func() {
			defer pending.Add(-1)
			work()
		}()
	}
	for _, s := range []*Store{waiting, left, dialling} {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		inBackground(func() { testenv.Equal(t, "a call failed", s.Apply(ctx, anyStep()[0]) != nil, true) })
		awaitInFlight(t, s.routes[0], func(b *batch) bool { return s == dialling || b.direct.Load() != nil })
		if s == left {
			cancel()
		}
	}
	for _, s := range stores {
		inBackground(func() { testenv.Equal(t, "the error of Close", s.Close(), nil) })
	}
	testenv.Eventually(t, "the calls and Close to return", func() bool { return pending.Load() == 0 })
	server.Signal(syscall.SIGCONT)
	testenv.Eventually(t, "the goroutines to end", func() bool { return runtime.NumGoroutine() <= goroutines })
	testenv.Eventually(t, "the sockets to close", func() bool {
		return strings.Contains(server.Text(t, "INFO", "clients"), "connected_clients:1\r")
	})
	runtime.KeepAlive(stores) // Otherwise the garbage collector could close a socket.
}

func TestParseReply(t *testing.T) {
	for whole, want := range map[string]string{
		"+OK\r\n": `"OK" <nil>`, "$0\r\n\r\n": `"" <nil>`, "$4\r\n\r\n\r\n\r\n": `"\r\n\r\n" <nil>`, "-OOM full\r\n": `"" OOM full`,
		"$-1\r\n": `"" unreadable reply from a script: "$-1"`, "\r\n": `"" unreadable reply from a script: ""`,
	} {
		for size := range len(whole) {
			if _, isComplete, _ := parseReply([]byte(whole[:size])); isComplete {
				t.Errorf("%q is complete", whole[:size])
			}
		}
		reply, isComplete, err := parseReply([]byte(whole))
		testenv.Prints(t, "true "+want, isComplete, fmt.Sprintf("%q", reply), err)
	}
}
