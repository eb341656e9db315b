package envoy

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/testenv"
)

const (
	tenEach       = "{name: ten, per: user, rate: 10/h, on_store_failure: closed}"
	tenEachByFile = "{key: user, rate_limit: {name: ten, unit: hour, requests_per_unit: 10}}"
)

// mixedCall returns the nth call of a mixed load, and what its response must have after the first status. Its other
// descriptors spell n in binary, so that no other call's response can pass for its own.
func mixedCall(n, users int) (c *call, rest []uint32) {
	descriptors := []string{fmt.Sprintf("user=%d padding=%s", n%users, strings.Repeat("x", []int{1, 100, 5000, 1, 20_000, 1, 1}[n%7]))}
	domain := "policy"
	if n%users%2 == 0 {
		domain = "files"
		descriptors = []string{fmt.Sprint("user=", n%users), descriptors[0]}
		rest = append(rest, 0)
	}
	for bits := n; bits > 0; bits /= 2 {
		descriptors = append(descriptors, fmt.Sprintf("%s=%d.%d", []string{"zero", "one"}[bits%2], n, bits))
		rest = append(rest, uint32(bits%2))
	}
	return newCall(domain, descriptors...), rest
}

func TestConcurrentCallsAdmitExactlyTheLimitAndGetTheirOwnResponses(t *testing.T) {
	t.Parallel()
	for name, open := range map[string]func(*testing.T) store.Store{
		"memory": inMemory,
		"redis":  func(t *testing.T) store.Store { return inRedis(t, testenv.StartRedis(t).URL()) },
	} {
		for _, echoes := range []bool{false, true} {
			t.Run(fmt.Sprint(name, " with metadata ", echoes), func(t *testing.T) {
				settings := Settings{DynamicMetadata: echoes, ResponseHeaders: true, LimitHeader: "l", RemainingHeader: "r", ResetHeader: "s"}
				descriptors := tenEachByFile + ", {key: one, rate_limit: {unit: hour, requests_per_unit: 2}}"
				r := serve(t, setup{store: open(t), limits: tenEach, descriptors: descriptors, options: Options{Settings: settings}})
				const users, total = 24, 600
				var calls []*call
				for n := range total {
					c, _ := mixedCall(n, users)
					calls = append(calls, c)
				}
				// The first calls are more than a group in one read, and the others arrive as they will.
				small := slices.DeleteFunc(slices.Clone(calls[:200]), func(c *call) bool { return len(c.request.String()) > 4000 })
				r.together(small...)
				for _, c := range calls {
					if !slices.Contains(small, c) {
						r.start(c)
					}
				}
				left := make([][]uint32, users)
				for n, c := range calls {
					_, rest := mixedCall(n, users)
					checkOwnResponse(t, c, rest, echoes)
					if c.response.OverallCode == rls.RateLimitResponse_OK {
						left[n%users] = append(left[n%users], c.response.Statuses[0].LimitRemaining)
					}
				}
				for user := range left {
					slices.Sort(left[user])
					testenv.EqualText(t, fmt.Sprint("what was left after each admission of user ", user), left[user], "[0 1 2 3 4 5 6 7 8 9]")
				}
			})
		}
	}
}

func checkOwnResponse(t *testing.T, c *call, rest []uint32, echoes bool) {
	t.Helper()
	<-c.done
	testenv.NoError(t, c.err)
	statuses := c.response.Statuses
	if len(statuses) != 1+len(rest) || statuses[0].CurrentLimit.GetName() != "ten" || statuses[0].Code != c.response.OverallCode {
		t.Fatalf("%.200s got %.500s", c.request, c.response)
	}
	var headers []string
	for _, h := range c.response.ResponseHeadersToAdd {
		headers = append(headers, h.Key)
	}
	for i, want := range rest {
		if c.request.Domain == "policy" {
			want = statuses[0].LimitRemaining
		}
		testenv.Equal(t, "what a descriptor has left", statuses[1+i].LimitRemaining, want)
	}
	switch {
	case c.request.Domain == "files":
		testenv.EqualText(t, "the headers", headers, "[l r s]")
	case c.response.OverallCode == rls.RateLimitResponse_OK:
		testenv.EqualText(t, "the headers", headers, "[RateLimit RateLimit-Policy Weir-Policy-Version]")
	default:
		testenv.EqualText(t, "the headers", headers, "[RateLimit RateLimit-Policy Weir-Policy-Version Weir-Decision-Id Retry-After]")
	}
	var echo map[string]any
	if echoes {
		echo = echoOf(c.request, func(string) bool { return false })
	}
	testenv.Equal(t, "the metadata is the call's own", fmt.Sprint(c.response.DynamicMetadata.AsMap()) == fmt.Sprint(echo), true)
}

// onFakeStores runs the test in fake time, on a store in memory and on a shared store.
func onFakeStores(t *testing.T, s setup, test func(*served)) {
	for name, open := range map[string]func(*testing.T) store.Store{"memory": inMemory, "shared": func(t *testing.T) store.Store { return newDistant(t) }} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s.store = open(t)
				test(serve(t, s))
			})
		})
	}
}

func TestABadCallFailsAloneAndChargesNothing(t *testing.T) {
	onFakeStores(t, setup{limits: tenEach, descriptors: tenEachByFile, server: ServerOptions{Token: "secret"}}, func(r *served) {
		want := map[*call]string{}
		expect := func(result string, c *call, tokens ...string) {
			c.ctx = metadata.NewOutgoingContext(c.ctx, metadata.MD{"weir-token": tokens})
			want[c] = result
		}
		for _, domain := range []string{"policy", "files"} {
			expect("Unauthenticated", newCall(domain, "user=a"))
			expect("Unauthenticated", newCall(domain, "user=a"), "secre")
			expect("Unauthenticated", newCall(domain, "user=a"), "secret", "secret")
			expect("InvalidArgument", newCall(domain, "user=a", "=v"), "secret")
			expect("OK 9", newCall(domain, "user=a"), "secret")
		}
		expect("OK 0", newCall("files", "other=a"), "secret")
		expect("InvalidArgument", newCall("policy", "user=a", "user=b"), "secret")
		expect("OVER_LIMIT 0", newCall("policy", "user="+strings.Repeat("x", 5000)), "secret")
		r.together(slices.Collect(maps.Keys(want))...)
		for c, result := range want {
			testenv.Equal(r, c.request.String(), c.result(), result)
			testenv.Equal(r, "it has a body", c.response.GetRawBody() != nil, result == "OVER_LIMIT 0")
		}
		ctx := metadata.AppendToOutgoingContext(r.Context(), "weir-token", "secret")
		err := r.conn.Invoke(ctx, rls.RateLimitService_ShouldRateLimit_FullMethodName, wrapperspb.Bytes([]byte{0xff}), new(rls.RateLimitResponse))
		testenv.Equal(r, "a message of another type", status.Code(err), codes.Internal)
		next := newCall("policy", "user=a")
		next.ctx = ctx
		testenv.Equal(r, "the next call", r.start(next).result(), "OK 8")
	})
}

type traceKey struct{}

// traceLog has the trace of each decision, after the user if the policy has decided.
type traceLog struct {
	engine.Observer
	mu    sync.Mutex
	lines []string
}

func (l *traceLog) add(ctx context.Context, subject string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = append(l.lines, fmt.Sprint(subject, " ", ctx.Value(traceKey{})))
}

func (*traceLog) Issuer() *decision.Issuer { return nil }

func (l *traceLog) Decided(ctx context.Context, c *engine.Call) { l.add(ctx, c.Attributes[3]) }

func TestEachDecisionJoinsItsOwnTrace(t *testing.T) {
	var traces traceLog
	s := setup{limits: tenEach, descriptors: tenEachByFile, observer: &traces}
	s.options.OnDecided = func(ctx context.Context, _ string, _ bool, charged int64, _ time.Duration) {
		traces.add(ctx, fmt.Sprint(charged))
	}
	s.server.JoinTrace = func(parent, state string) context.Context {
		return context.WithValue(context.Background(), traceKey{}, parent+"/"+state)
	}
	traced := func(c *call, pairs ...string) *call {
		c.ctx = metadata.AppendToOutgoingContext(c.ctx, pairs...)
		return c
	}
	onFakeStores(t, s, func(r *served) {
		traces.lines = nil
		r.together(
			traced(newCall("policy", "user=a"), "traceparent", "A", "tracestate", "x=1", "tracestate", "y=2"),
			traced(newCall("policy", "user=b"), "traceparent", "B", "traceparent", "second"),
			traced(newCall("policy", "user=c"), "tracestate", "x=3"),
			traced(newCall("files", "user=a"), "traceparent", "one"),
			traced(newCall("files", "user=a", "user=b"), "traceparent", "two"),
		)
		time.Sleep(time.Second)
		synctest.Wait()
		testenv.EqualText(r, "the traces", slices.Sorted(slices.Values(traces.lines)), "[1 one/ 2 two/ a A/x=1,y=2 b B/ c <nil>]")
	})
}

func TestACallPastItsDeadlineIsNotCharged(t *testing.T) {
	onFakeStores(t, setup{limits: tenEach, descriptors: tenEachByFile}, func(r *served) {
		for _, domain := range []string{"policy", "files"} {
			// The timeout runs from the headers, and the message follows them late.
			late := newCall(domain, "user=a").within(20 * time.Millisecond)
			stream := testenv.Must[grpc.ClientStream](r)(r.conn.NewStream(late.ctx, &grpc.StreamDesc{}, rls.RateLimitService_ShouldRateLimit_FullMethodName))
			time.Sleep(20 * time.Millisecond)
			testenv.NoError(r, stream.SendMsg(late.request))
			testenv.Equal(r, "the late call", status.Code(stream.RecvMsg(new(rls.RateLimitResponse))), codes.DeadlineExceeded)
			testenv.Equal(r, "the next call", r.start(newCall(domain, "user=a").within(20*time.Millisecond)).result(), "OK 9")
		}
	})
}

func TestCallsOfOneReadShareARoundTrip(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		counters := newDistant(t)
		r := serve(t, setup{store: counters, limits: tenEach, descriptors: tenEachByFile})
		var calls []*call
		for n := range maxGroup + 2 {
			calls = append(calls, newCall([]string{"policy", "files"}[n%2], fmt.Sprint("user=", n)).within(time.Second+time.Duration(n)*time.Millisecond))
		}
		counters.trips.Store(0)
		sentAt := r.together(calls...)
		for _, c := range calls {
			testenv.Prints(t, "OK 9 1ms", c.result(), c.endedAt.Sub(sentAt))
		}
		testenv.Equal(t, "round trips", counters.trips.Load(), 2)
	})
}

func TestCallsWithManyLimitsMakeSmallerGroups(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		counters := newDistant(t)
		r := serve(t, setup{store: counters, limits: tenEach, descriptors: tenEachByFile})
		var calls []*call
		for n := range 6 {
			var descriptors []string
			for i := range fullGroupCharges / 2 {
				descriptors = append(descriptors, fmt.Sprint("user=", n, "-", i))
			}
			calls = append(calls, newCall("files", descriptors...))
		}
		counters.trips.Store(0)
		sentAt := r.together(calls...)
		for _, c := range calls {
			testenv.Prints(t, "OK 1ms", c.result()[:2], c.endedAt.Sub(sentAt))
		}
		testenv.Equal(t, "round trips", counters.trips.Load(), 3)
	})
}

func TestEachCallWaitsOnlyForItsOwnServerAndDeadline(t *testing.T) {
	const ms = time.Millisecond
	const limits = `{name: strict, match: {domain: closed}, per: user, rate: 10/h, on_store_failure: closed},
		{name: lenient, match: {domain: open}, per: user, rate: 10/h, on_store_failure: open}`
	for seed := range uint64(10) {
		synctest.Test(t, func(t *testing.T) {
			r := serve(t, setup{store: newDistant(t), limits: limits, descriptors: tenEachByFile})
			var calls []*call
			want := map[*call]string{}
			expect := func(result string, c *call) {
				calls = append(calls, c)
				want[c] = result
			}
			expect("OVER_LIMIT 15ms", newCall("closed", "user=a!").within(20*ms))
			expect("OK 15ms", newCall("open", "user=a!").within(20*ms))
			expect("Unavailable 15ms", newCall("files", "user=a!").within(20*ms))
			expect("OVER_LIMIT 15ms", newCall("closed", "user=b!").within(21*ms))
			expect("OVER_LIMIT 21ms", newCall("closed", "user=c!").within(28*ms))
			expect("DeadlineExceeded 2ms", newCall("closed", "user=d!").within(2*ms))
			expect("OVER_LIMIT 100ms", newCall("closed", "user=e!").within(time.Second))
			expect("OVER_LIMIT 100ms", newCall("closed", "user=f!"))
			expect("Unavailable 100ms", newCall("files", "user=f!"))
			expect("OK 1ms", newCall("closed", "user=a").within(20*ms))
			expect("OK 1ms", newCall("closed", "user=b"))
			expect("OK 0s", newCall("files", "other=a"))
			rand.New(rand.NewPCG(seed, 0)).Shuffle(len(calls), reflect.Swapper(calls))
			sentAt := r.together(calls...)
			for _, c := range calls {
				code, _, _ := strings.Cut(c.result(), " ")
				testenv.Equal(t, c.request.String(), fmt.Sprint(code, " ", c.endedAt.Sub(sentAt)), want[c])
			}
		})
	}
}

func TestLeasedLimitsUseTheirLeases(t *testing.T) {
	const leased = "{name: hot, rate: 10k/s, accuracy: leased}"
	for name, limits := range map[string]string{"one limit": leased, "two limits": leased + ", " + strings.Replace(leased, "hot", "hotter", 1)} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				counters := newDistant(t)
				r := serve(t, setup{store: counters, limits: limits})
				const reads, each = 20, 20
				for range reads {
					var calls []*call
					for range each {
						calls = append(calls, newCall("policy", "user=a").within(20*time.Millisecond))
					}
					r.together(calls...)
					for _, c := range calls {
						testenv.Equal(t, "it is admitted", strings.HasPrefix(c.result(), "OK "), true)
					}
				}
				if steps := counters.steps.Load(); steps > reads*each/8 {
					t.Errorf("%d calls took %d steps", reads*each, steps)
				}
			})
		})
	}
}

func freeze(t *testing.T, server *testenv.Redis) (thaw func()) {
	server.Signal(syscall.SIGSTOP)
	thaw = func() { server.Signal(syscall.SIGCONT) }
	t.Cleanup(thaw)
	return thaw
}

func TestOnAFrozenRedisOnlyTheHurriedCallGivesUp(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	r := serve(t, setup{store: inRedis(t, server.URL()), limits: tenEach})
	testenv.Equal(t, "before the freeze", r.start(newCall("policy", "user=a")).result(), "OK 9")
	thaw := freeze(t, server)
	var patient []*call
	// On a busy machine, the deadline may pass before the call is looked at.
	testenv.Eventually(t, "the failure mode's decision", func() bool {
		hurried := newCall("policy", fmt.Sprint("user=hurried", len(patient))).within(20 * time.Millisecond)
		patient = append(patient, newCall("policy", fmt.Sprint("user=patient", len(patient))))
		r.together(hurried, patient[len(patient)-1])
		return hurried.result() == "OVER_LIMIT 0"
	})
	thaw()
	for _, c := range patient {
		testenv.Equal(t, "a call without a deadline", c.result(), "OK 9")
	}
}

// usersByRoute sorts some users by the route of their counters.
func (r *served) usersByRoute() map[store.Route][]string {
	users := map[store.Route][]string{}
	for n := range 24 {
		c := &engine.Call{}
		c.Attributes = []string{"user", fmt.Sprint(n)}
		route := r.engine.RouteOf(testenv.Must[*store.Step](r)(r.engine.Begin(c)))
		users[route] = append(users[route], fmt.Sprint("user=", n))
	}
	return users
}

func TestAFrozenPrimaryHoldsUpOnlyItsOwnCalls(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartCluster(t, false)
	r := serve(t, setup{store: inRedis(t, cluster.URL), limits: strings.Replace(tenEach, "10/h", "3/h", 1)})
	var users map[store.Route][]string
	testenv.Eventually(t, "a route for each primary", func() bool {
		users = r.usersByRoute()
		return len(users) == len(cluster.Primaries) && users[store.Alone] == nil
	})
	var all []*call
	byRoute, byUser := map[store.Route][]*call{}, map[string][]*call{}
	for route := range users {
		for _, user := range users[route] {
			testenv.Equal(t, "before the freeze", r.start(newCall("policy", user)).result(), "OK 2")
			byUser[user] = []*call{newCall("policy", user), newCall("policy", user), newCall("policy", user)}
			byRoute[route] = append(byRoute[route], byUser[user]...)
			all = append(all, byUser[user]...)
		}
	}
	thaw := freeze(t, cluster.Primaries[0])
	r.together(all...)
	testenv.Eventually(t, "the responses of two primaries", func() bool {
		maps.DeleteFunc(byRoute, func(_ store.Route, calls []*call) bool {
			return !slices.ContainsFunc(calls, func(c *call) bool { return !c.isDone() })
		})
		return len(byRoute) <= 1
	})
	testenv.Equal(t, "primaries whose calls still wait", len(byRoute), 1)
	thaw()
	for user, calls := range byUser {
		results := []string{calls[0].result(), calls[1].result(), calls[2].result()}
		slices.Sort(results)
		testenv.EqualText(t, user, results, "[OK 0 OK 1 OVER_LIMIT 0]")
	}
}
