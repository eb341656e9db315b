package e2e

import (
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/weirhq/weir/internal/api/gatewayapi"
	"github.com/weirhq/weir/internal/testenv"
)

// runNATS is NATS's own server and flags, as a process that can be killed.
func runNATS() {
	options, err := server.ConfigureOptions(flag.NewFlagSet("nats-server", flag.ExitOnError), os.Args[1:], nil, nil, nil)
	if err != nil {
		server.PrintAndDie(err.Error())
	}
	s, err := server.NewServer(options)
	if err != nil {
		server.PrintAndDie(err.Error())
	}
	s.ConfigureLogger()
	s.Start()
	s.WaitForShutdown()
}

// sale is a backend, and callers that order from it through gateways. An order's body is its number.
type sale struct {
	t       *testing.T
	backend string
	client  *http.Client
	// gateways has the URL of each, which changes at a restart.
	gateways [2]atomic.Pointer[string]
	next     atomic.Int64
	isDown   atomic.Bool

	mu sync.Mutex
	// accepted has the Location of each order that got a 202, and arrived the key under which it came.
	accepted, arrived map[string]string
}

func newSale(t *testing.T) *sale {
	s := &sale{t: t, accepted: map[string]string{}, arrived: map[string]string{}, client: &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 16}}}
	t.Cleanup(s.client.CloseIdleConnections)
	s.backend = startBackend(t, func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if order, _, _ := strings.Cut(string(body), " "); s.isDown.Load() {
			w.WriteHeader(http.StatusInternalServerError)
		} else if err == nil {
			s.mu.Lock()
			defer s.mu.Unlock()
			if key, isRepeat := s.arrived[order]; isRepeat && key != r.Header.Get("Idempotency-Key") {
				t.Errorf("order %s came again under another key", order)
			}
			s.arrived[order] = r.Header.Get("Idempotency-Key")
			fmt.Fprint(w, "placed ", order)
		}
	})
	return s
}

func (s *sale) flags(settings string, more ...string) []string {
	return append(gatewayFlags(s.t, s.backend, "{name: orders, upstream: shop, queue: {"+settings+"}}"), append(more, "--policy", testenv.File(s.t, "policy.yaml", "baseline: none"))...)
}

func (s *sale) use(nodes ...*plane) {
	for i := range s.gateways {
		s.gateways[i].Store(new(nodes[i%len(nodes)].listener("gateway")))
	}
}

func (s *sale) send(via int64, method, path, body string, headers ...string) page {
	request, _ := http.NewRequestWithContext(s.t.Context(), method, *s.gateways[via%2].Load()+path, strings.NewReader(body))
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	response, err := s.client.Do(request)
	if err != nil {
		return page{body: err.Error()}
	}
	defer response.Body.Close()
	content, _ := io.ReadAll(response.Body)
	return page{response.StatusCode, response.Header, string(content)}
}

// order gives every third one a key.
func (s *sale) order(padding int) page {
	n := s.next.Add(1)
	order := fmt.Sprint(n)
	got := s.send(n, http.MethodPost, "/orders", order+" "+strings.Repeat("x", padding), map[bool][]string{true: {"Idempotency-Key", order}}[n%3 == 0]...)
	switch {
	case got.status == http.StatusAccepted:
		s.mu.Lock()
		defer s.mu.Unlock()
		s.accepted[order] = got.header.Get("Location")
	case got.status != 0 && (got.status != http.StatusServiceUnavailable || got.header.Get("Retry-After") == ""):
		s.t.Errorf("an order got %v", got)
	}
	return got
}

func (s *sale) counts() (accepted, missing int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for order := range s.accepted {
		if s.arrived[order] == "" {
			missing++
		}
	}
	return len(s.accepted), missing
}

// floodUntil has that many more orders accepted, and calls fault while they still come.
func (s *sale) floodUntil(more int, fault func()) {
	var isOver atomic.Bool
	var callers sync.WaitGroup
	defer callers.Wait()
	defer isOver.Store(true)
	before, _ := s.counts()
	for range 16 {
		callers.Go(func() {
			for !isOver.Load() {
				if s.order(100).status != http.StatusAccepted {
					time.Sleep(20 * time.Millisecond)
				}
			}
		})
	}
	testenv.Eventually(s.t, "orders to be accepted", func() bool { now, _ := s.counts(); return now >= before+more })
	fault()
}

// drainSome waits until that many more have arrived, and fails if that leaves none.
func (s *sale) drainSome(more int) {
	_, before := s.counts()
	testenv.Eventually(s.t, "orders to arrive", func() bool { _, now := s.counts(); return now <= max(before-more, 0) })
	if _, left := s.counts(); left == 0 {
		s.t.Fatal("the queue has drained, so a fault now would show nothing")
	}
}

func (s *sale) expectAllDone(p *plane) {
	testenv.Eventually(s.t, "every accepted order to arrive", func() bool { _, missing := s.counts(); return missing == 0 })
	testenv.Eventually(s.t, "the queue to be empty", func() bool { return p.queue().State == "idle" })
	for order, location := range s.accepted {
		var got page
		testenv.Eventually(s.t, "a job's state", func() bool {
			got = s.send(1, http.MethodGet, location, "")
			return got.status != http.StatusServiceUnavailable
		})
		if !strings.Contains(got.body, `"state":"done"`) || !strings.Contains(got.body, `"placed `+order+`"`) {
			s.t.Fatalf("order %s: %v", order, got)
		}
	}
}

func (p *plane) queue() gatewayapi.QueueStatus {
	var list struct{ Queues []gatewayapi.QueueStatus }
	if !p.call(http.MethodGet, "/v1/queues", "", &list) {
		p.t.Fatal("the queue cannot be seen")
	}
	return list.Queues[0]
}

// awaitQueue waits until the broker answers.
func (p *plane) awaitQueue() {
	testenv.Eventually(p.t, "the broker", func() bool { return p.queue().State != "unavailable" })
}

func TestKillingANodeLosesNoAcceptedRequest(t *testing.T) {
	t.Parallel()
	for _, engine := range []string{"embedded", "kafka"} {
		t.Run(engine, func(t *testing.T) {
			t.Parallel()
			s, kills := newSale(t), 3
			if engine == "kafka" {
				cluster, err := kfake.NewCluster()
				if err != nil {
					t.Fatal(err)
				}
				t.Cleanup(cluster.Close)
				// Each restart waits for the group to drop the dead member.
				engine, kills = "kafka://"+strings.Join(cluster.ListenAddrs(), ","), 1
			}
			p := startPlane(t, s.flags("rate: 150/s, concurrency: 8", "--queue", engine)...)
			s.use(p)
			crash := func() {
				p.Stop(os.Kill)
				p.start()
				s.use(p)
			}
			// A paused queue keeps some for the drain, however slow the machine.
			p.awaitQueue()
			for i := range 2 * kills {
				p.weir(rootToken, "queue", []string{"resume", "pause"}[i%2], "orders")
				s.floodUntil(1000/kills, func() { p.Stop(os.Kill) })
				crash()
				p.awaitQueue()
			}
			testenv.Equal(t, "after a restart", p.queue().State, "paused")
			p.weir(rootToken, "queue", "resume", "orders")
			for range kills {
				s.drainSome(30)
				crash()
			}
			s.expectAllDone(p)
		})
	}
}

// natsCluster is three servers, each a process.
type natsCluster struct {
	t       *testing.T
	hosts   []string
	args    map[string][]string
	running map[string]*testenv.Process
}

func startNATSCluster(t *testing.T) *natsCluster {
	c := &natsCluster{t: t, args: map[string][]string{}, running: map[string]*testenv.Process{}}
	var routes []string
	for range 3 {
		c.hosts, routes = append(c.hosts, testenv.FreeAddress(t)), append(routes, "nats://"+testenv.FreeAddress(t))
	}
	for i, host := range c.hosts {
		name := fmt.Sprint("s", i)
		c.args[name] = []string{
			"-js", "-sd", t.TempDir(), "-n", name, "-a", "127.0.0.1", "-p", strings.TrimPrefix(host, "127.0.0.1:"),
			"-cluster_name", "c", "-cluster", routes[i], "-routes", strings.Join(routes, ","),
		}
		c.start(name)
	}
	return c
}

func (c *natsCluster) start(name string) {
	c.running[name] = testenv.Start(c.t, exec.CommandContext(c.t.Context(), "nats-server", c.args[name]...))
}

// leader is that of the line, once all three have all of it.
func (c *natsCluster) leader() (name string) {
	conn, err := nats.Connect(strings.Join(c.hosts, ","), nats.Timeout(time.Minute))
	if err != nil {
		c.t.Fatal(err)
	}
	defer conn.Close()
	js, _ := jetstream.New(conn)
	testenv.Eventually(c.t, "three current replicas", func() bool {
		for info := range js.ListStreams(c.t.Context()).Info() {
			if peers := info.Cluster.Replicas; strings.HasSuffix(info.Config.Name, "-jobs") && len(peers) == 2 && peers[0].Current && peers[1].Current {
				name = info.Cluster.Leader
			}
		}
		return name != ""
	})
	return name
}

func TestKillingAJetStreamServerLosesNoAcceptedRequest(t *testing.T) {
	t.Parallel()
	s, cluster := newSale(t), startNATSCluster(t)
	flags := s.flags("rate: 150/s", "--queue", "nats://"+strings.Join(cluster.hosts, ","), "--store", testenv.StartRedis(t).URL())
	worker, acceptor := startPlane(t, flags...), startPlane(t, append(flags, "--queue-accept-only")...)
	s.use(worker, acceptor)
	worker.awaitQueue()

	leader := cluster.leader()
	s.floodUntil(400, func() { cluster.running[leader].Stop(os.Kill) })
	s.floodUntil(100, func() { cluster.start(leader) })

	testenv.Eventually(t, "a pause", func() bool { return acceptor.call(http.MethodPost, "/v1/queues/orders/pause", "", new(any)) })
	s.floodUntil(800, func() {})
	leader = cluster.leader()
	testenv.Eventually(t, "its end", func() bool { return acceptor.call(http.MethodPost, "/v1/queues/orders/resume", "", new(any)) })
	s.drainSome(30)
	cluster.running[leader].Stop(os.Kill)
	s.expectAllDone(acceptor)

	for _, process := range cluster.running {
		process.Stop(os.Kill)
	}
	testenv.Equal(t, "with no broker", s.order(0).header.Get("Weir-Cause"), "queue_unavailable")
	worker.Stop(syscall.SIGTERM)
	worker.start()
	s.use(worker)
	worker.awaitLog("queue_failing")
	testenv.Equal(t, "from a node that started with none", s.order(0).status, http.StatusServiceUnavailable)
}

func TestOperatingAQueue(t *testing.T) {
	t.Parallel()
	s := newSale(t)
	p := startPlane(t, s.flags("rate: 100/s, attempts: 1")...)
	s.use(p)
	p.awaitQueue()
	has := func(got string, wants ...string) {
		for _, want := range wants {
			t.Helper()
			if !strings.Contains(strings.Join(strings.Fields(got), " "), want) {
				t.Errorf("got %s, want %s", got, want)
			}
		}
	}
	has(p.weir(rootToken, "queue", "pause", "orders", "--reason", "a failover"), "orders paused 0", "paused by admin", "a failover")
	s.floodUntil(200, func() {})
	count, _ := s.counts()
	status := p.queue()
	testenv.Equal(t, "the depth and the time to drain", fmt.Sprint(status.Depth, *status.DrainMS, status.OldestMS > 0), fmt.Sprint(count, 10*count, true))

	s.isDown.Store(true)
	p.weir(rootToken, "queue", "resume", "orders")
	testenv.Eventually(t, "all to die", func() bool { return p.queue().Dead == int64(count) })
	has(p.weir(rootToken, "queue"), "ROUTE STATE DEPTH OLDEST PER SECOND DRAINS IN DEAD")
	has(p.weir(rootToken, "queue", "dead", "orders", "--max", "2"), "POST /orders", "failed 1 the upstream answered 500", "there may be more")
	var listed gatewayapi.DeadPage
	_ = json.Unmarshal([]byte(p.weir(rootToken, "queue", "dead", "orders", "--json", "--max", "1000")), &listed)
	testenv.Equal(t, "the list", len(listed.Jobs), count)

	s.isDown.Store(false)
	has(p.weir(rootToken, "queue", "discard", "orders", s.accepted["1"]), "1 discarded")
	output, _ := command(t, p.dir, "queue", "redrive", "orders", s.accepted["1"], "--admin", "http://"+p.address, "--token", rootToken).CombinedOutput()
	has(string(output), "not among the dead")
	delete(s.accepted, "1")
	has(p.weir(rootToken, "queue", "redrive", "orders", "--all"), fmt.Sprint(count-1, " redriven"))
	testenv.Equal(t, "a graceful stop", p.Stop(syscall.SIGTERM), 0)
	p.start()
	s.use(p)
	s.expectAllDone(p)
	testenv.Equal(t, "the discarded one", s.arrived["1"], "")
	has(p.weir(rootToken, "audit"), "queue_paused", "queue_resumed", "jobs_dead", "jobs_redriven", "jobs_discarded")

	for flags, want := range map[string]string{
		"--queue amqp://h": "must be embedded, or", "--queue-accept-only": "needs a --queue that other nodes share", "--queue nats://127.0.0.1:1 --queue-sync": "is for the embedded queue",
	} {
		output, _ := command(t, t.TempDir(), append([]string{"serve", "--listen", "off", "--grpc-listen", "off", "--admin-listen", "off", "--gateway-listen", "127.0.0.1:0"}, strings.Fields(flags)...)...).CombinedOutput()
		has(string(output), want)
	}
}
