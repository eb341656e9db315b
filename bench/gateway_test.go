package bench

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/testenv"
)

const connections = 64

// line is a client that costs little, so that the cores go to the proxy. It reads only answers of a stated length.
type line struct {
	net.Conn
	answers *bufio.Reader
}

func dialLine(b *testing.B, address string) *line {
	conn, err := new(net.Dialer).DialContext(b.Context(), "tcp", address)
	if err != nil {
		b.Error(err)
		return nil
	}
	b.Cleanup(func() { _ = conn.Close() })
	return &line{conn, bufio.NewReader(conn)}
}

// get gives 0 for no answer.
func (l *line) get(path, header string) (status int) { return l.send("GET "+path, header, "") }

func (l *line) send(call, header, body string) (status int) {
	return l.exchange(requestText(call, header, body))
}

func requestText(call, header, body string) string {
	return call + " HTTP/1.1\r\nHost: bench\r\nUser-Agent: bench\r\nAccept: */*\r\n" + header + "\r\n\r\n" + body
}

func (l *line) exchange(request string) (status int) {
	if _, err := io.WriteString(l, request); err != nil {
		return 0
	}
	for length := 0; ; {
		text, err := l.answers.ReadSlice('\n')
		switch {
		case err != nil:
			return 0
		case status == 0:
			status, _ = strconv.Atoi(string(text[9:12]))
		case len(text) > 16 && bytes.EqualFold(text[:16], []byte("Content-Length: ")):
			length, _ = strconv.Atoi(string(text[16 : len(text)-2]))
		case len(text) == 2:
			_, _ = l.answers.Discard(length)
			return status
		}
	}
}

func through(b *testing.B, address string, keys keySet) contender {
	awaitListener(b, address)
	var lines [connections]*line
	for i := range lines {
		lines[i] = dialLine(b, address)
	}
	return func(caller, n int) bool {
		return lines[caller].get("/products/7", "X-User: "+keys.at(n)) == http.StatusOK
	}
}

func startNginx(b *testing.B, workers int, upstream, location string) (address string) {
	address = testenv.FreeAddress(b)
	config := testenv.File(b, "nginx.conf", fmt.Sprintf(`daemon off; worker_processes %d; pid nginx.pid; error_log stderr; events {}
http { access_log off; keepalive_requests 100000000; client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  %s server { listen %s reuseport; location / { %s } } }`, workers, upstream, address, location))
	process := testenv.Start(b, exec.Command(testenv.Program(b, "nginx"), "-e", "stderr", "-p", filepath.Dir(config), "-c", config))
	b.Cleanup(func() { process.Stop(syscall.SIGTERM) })
	return address
}

func startGateway(b *testing.B, program, policy, file string, flags ...string) (*served, string) {
	s := serve(b, program, append(flags, "--policy", testenv.File(b, "policy.yaml", policy), "--gateway", testenv.File(b, "gateway.yaml", file), "--gateway-listen", "127.0.0.1:0")...)
	return s, s.await(`for=gateway url=http://(\S+)\n`)
}

// BenchmarkGateway has each proxy pass 1 KiB answers from one nginx, over connections that are kept.
func BenchmarkGateway(b *testing.B) {
	defer debug.SetGCPercent(debug.SetGCPercent(400))
	keys, program := newKeySet(manyKeys).shuffled(), buildWeir(b)
	backend := startNginx(b, 1, "", "return 200 "+strings.Repeat("x", 1024)+";")
	policy := "attributes: {user: {header: X-User}}\n" + keys.policy()
	file := `{upstreams: {u: {url: "http://` + backend + `", breaker: true}}, routes: [{upstream: u%s}]}`
	_, inMemory := startGateway(b, program, policy, fmt.Sprintf(file, ""))
	_, onRedis := startGateway(b, program, policy, fmt.Sprintf(file, ""), "--store", testenv.StartRedis(b).URL())
	_, cached := startGateway(b, program, policy, fmt.Sprintf(file, ", cache: {ttl: 1h, public: true}"))
	nginx := startNginx(b, 2, "upstream u { server "+backend+"; keepalive 256; keepalive_requests 100000000; }", `proxy_pass http://u; proxy_http_version 1.1; proxy_set_header Connection "";`)

	caddy := testenv.FreeAddress(b)
	_, port, _ := net.SplitHostPort(caddy)
	cmd := exec.Command(testenv.Program(b, "caddy"), "run")
	cmd.Dir = filepath.Dir(testenv.File(b, "Caddyfile", fmt.Sprintf("{\nadmin off\nauto_https off\n}\n:%s {\nbind 127.0.0.1\nreverse_proxy %s {\ntransport http {\nkeepalive_idle_conns_per_host 256\n}\n}\n}", port, backend)))
	cmd.Env = []string{"HOME=" + cmd.Dir}
	testenv.Start(b, cmd)

	var contenders []contender
	for _, address := range []string{caddy, inMemory, onRedis, cached, nginx} {
		contenders = append(contenders, through(b, address, keys))
	}
	results := race(b, connections, contenders...)
	for i, name := range []string{"caddy", "weir", "weir-redis", "weir-hit", "nginx"} {
		b.ReportMetric(median(results[i].rates), name+"/s")
		if i > 0 {
			b.ReportMetric(results[i].over(results[0]), name+"-x-caddy")
		}
	}
}

// BenchmarkOverload offers ten times what an upstream can take, which queues, and finishes even calls that were given up.
func BenchmarkOverload(b *testing.B) {
	defer debug.SetGCPercent(debug.SetGCPercent(400))
	const workers, work, span, patience = 8, 20 * time.Millisecond, 30 * time.Second, time.Second
	program := buildWeir(b)
	for _, adaptive := range []bool{true, false} {
		b.Run(fmt.Sprint("adaptive=", adaptive), func(b *testing.B) {
			busy := make(chan struct{}, workers)
			backend := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
				select {
				case busy <- struct{}{}:
					time.Sleep(work)
					<-busy
				case <-b.Context().Done():
				}
			}))
			b.Cleanup(backend.Close)
			direct := through(b, backend.Listener.Addr().String(), newKeySet(1))
			capacity := median(race(b, 2*workers, direct)[0].rates)

			_, address := startGateway(b, program, "attributes: {priority: {header: X-Priority, from: proxy}}\ntrusted_proxies: [127.0.0.1]\nbaseline: none",
				fmt.Sprintf(`{upstreams: {u: {url: %q, timeout: 1s, breaker: true, adaptive: %v}}, routes: [{upstream: u}]}`, backend.URL, adaptive))
			var mu sync.Mutex
			var times []time.Duration
			var high, highServed atomic.Int64
			var callers sync.WaitGroup
			idle := make(chan *line, 10_000)
			pace(time.Now(), span, 10*capacity, func(n int) {
				callers.Go(func() {
					start, priority := time.Now(), int64(n%20/19)
					var l *line
					select {
					case l = <-idle:
					default:
						l = dialLine(b, address)
						if l == nil {
							return
						}
					}
					high.Add(priority)
					if l.get("/", fmt.Sprint("X-Priority: ", 9*priority)) == http.StatusOK && time.Since(start) <= patience {
						highServed.Add(priority)
						mu.Lock()
						times = append(times, time.Since(start))
						mu.Unlock()
					}
					idle <- l
				})
			})
			callers.Wait()
			b.ReportMetric(capacity, "capacity/s")
			b.ReportMetric(100*float64(len(times))/span.Seconds()/capacity, "goodput-%")
			b.ReportMetric(100*float64(highServed.Load())/float64(high.Load()), "high-priority-served-%")
			b.ReportMetric(percentile(times, 99), "p99-ms")
		})
	}
}

// BenchmarkMadeUpIDs asks a gateway on Redis for a million random ids, of which none is among the million that exist.
func BenchmarkMadeUpIDs(b *testing.B) {
	const million = 1_000_000
	var ids []byte
	for i := range million {
		ids = append(strconv.AppendInt(ids, int64(i), 10), '\n')
	}
	var reached, asked atomic.Int64
	backend := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { reached.Add(1); http.NotFound(w, r) }))
	defer backend.Close()
	node, address := startGateway(b, buildWeir(b), "baseline: none", fmt.Sprintf(`{upstreams: {u: {url: %q}}, routes: [{match: {path: "/{id}"}, upstream: u, cache: {valid_ids: {file: %q}}}]}`,
		backend.URL, testenv.File(b, "ids.txt", string(ids))), "--store", testenv.StartRedis(b).URL())
	node.await(`(ids_loaded)`)
	var callers sync.WaitGroup
	start := time.Now()
	for range connections {
		l := dialLine(b, address)
		callers.Go(func() {
			for asked.Add(1) <= million && !b.Failed() {
				if status := l.get(fmt.Sprint("/", million+rand.Int64N(1<<62)), "X: 1"); status != http.StatusNotFound {
					b.Error(status)
				}
			}
		})
	}
	callers.Wait()
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(100*float64(reached.Load())/million, "reached-%")
	b.ReportMetric(million/time.Since(start).Seconds(), "asked/s")
}
