package gateway

import (
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/reload"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/queue/broker/embeddedbroker"
	"github.com/weirhq/weir/internal/testenv"
)

// backend answers by a handler that a test may swap, and at first with its name and the number of the call.
type backend struct {
	*httptest.Server
	calls   atomic.Int64
	handler atomic.Pointer[http.HandlerFunc]
}

func bothProtocols() *http.Protocols {
	p := &http.Protocols{}
	p.SetHTTP1(true)
	p.SetUnencryptedHTTP2(true)
	return p
}

func newBackend(t *testing.T, name string) *backend {
	b := &backend{}
	b.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		n := b.calls.Add(1)
		if h := b.handler.Load(); h != nil {
			(*h)(w, r)
		} else {
			fmt.Fprint(w, name, n)
		}
	}))
	b.Config.Protocols = bothProtocols()
	b.Start()
	t.Cleanup(func() { b.CloseClientConnections(); b.Close() })
	return b
}

func (b *backend) serve(h http.HandlerFunc) { b.handler.Store(&h) }

// answer gives a status and headers, and the number of the call as the body.
func (b *backend) answer(status int, headers ...string) {
	b.serve(func(w http.ResponseWriter, _ *http.Request) {
		for i := 0; i < len(headers); i += 2 {
			w.Header().Add(headers[i], headers[i+1])
		}
		w.WriteHeader(status)
		fmt.Fprint(w, b.calls.Load())
	})
}

func hang(_ http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	<-r.Context().Done()
}

func hangUp(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }

type rig struct {
	*testing.T
	*Gateway
	// Options are those that the gateway was made with.
	Options
	server       *httptest.Server
	shop, backup *backend
	dir          string

	// onUsage, if a test sets it, is told of each call to a model that was charged.
	onUsage func(fleet.Usage)

	heardMu sync.Mutex
	heard   []string
}

// newRig takes settings for the upstream shop, the routes, a policy, and the names and contents of other files.
func newRig(t *testing.T, shop, routes, limits string, files ...string) *rig {
	t.Parallel()
	r := &rig{T: t, shop: newBackend(t, "shop"), backup: newBackend(t, "backup"), dir: t.TempDir()}
	for i := 0; i < len(files); i += 2 {
		r.write(files[i], files[i+1])
	}
	config := r.parse(shop, routes)
	p, err := policy.ParseIn(r.dir, []byte("baseline: none\n"+limits), config.UsedAttributes()...)
	r.check(err)
	counters, err := memory.Open(memory.Options{})
	r.check(err)
	events := event.NewSink(func(e event.Event) {
		r.heardMu.Lock()
		defer r.heardMu.Unlock()
		r.heard = append(r.heard, fmt.Sprint(e.Kind, e.Details))
	})
	inForce, err := reload.Start(engine.Options{Store: counters, Policy: p})
	r.check(err)
	r.Options = Options{Policy: inForce, Events: events, Logger: slog.New(slog.DiscardHandler), Queues: Queues{
		Store: counters, Open: func() (broker.Broker, error) {
			return embeddedbroker.Open(embeddedbroker.Options{Dir: filepath.Join(r.dir, "queue")})
		},
	}}
	r.OnUsage = func(u fleet.Usage) {
		if r.onUsage != nil {
			r.onUsage(u)
		}
	}
	r.Gateway = New(r.Options)
	r.check(r.Load(config))
	r.server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) { r.ServeHTTP(w, request) }))
	r.server.Config.Protocols = bothProtocols()
	r.server.Start()
	t.Cleanup(func() {
		r.server.CloseClientConnections()
		r.server.Close()
		r.Close()
		inForce.Close()
		events.Close()
		r.check(counters.Close())
	})
	return r
}

// usePolicy replaces the gateway, before its first request, with one that has the same routes and another engine.
func (r *rig) usePolicy(inForce *reload.Policy) {
	file := r.table.Load().routes.File
	r.Close()
	r.Policy = inForce
	r.Gateway = New(r.Options)
	r.check(r.Load(file))
}

func (r *rig) check(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) write(name, content string) {
	r.check(os.WriteFile(filepath.Join(r.dir, name), []byte(content), 0o600))
}

func (r *rig) parse(shop, routes string) *config.Config {
	source := fmt.Sprintf("upstreams:\n  backup: {url: %q}\n  dead: {url: \"http://127.0.0.1:1\"}\n  shop: {url: %q, %s}\nroutes: [%s]", r.backup.URL, r.shop.URL, shop, routes)
	config, err := config.Parse(r.dir, []byte(source))
	r.check(err)
	return config
}

func (r *rig) awaitEvent(part string) {
	r.Helper()
	testenv.Eventually(r, "the event "+part, func() bool {
		r.heardMu.Lock()
		defer r.heardMu.Unlock()
		return strings.Contains(strings.Join(r.heard, "\n"), part)
	})
}

type page struct {
	status int
	http.Header
	body string
}

// String is the status, the source, any cause, and any body but a problem's.
func (p page) String() string {
	if strings.Contains(p.Get("Content-Type"), "problem") {
		p.body = ""
	}
	return strings.Join(strings.Fields(fmt.Sprint(p.status, " ", p.Get(pipeline.SourceHeader), " ", p.Get(pipeline.CauseHeader), " ", p.body)), " ")
}

// request sends the target as it is spelled.
func (r *rig) request(call string, body io.Reader, headers ...string) *http.Request {
	method, target, _ := strings.Cut(call, " ")
	request, _ := http.NewRequestWithContext(r.Context(), method, r.server.URL, body)
	request.URL.Opaque, request.URL.RawQuery, _ = strings.Cut(target, "?")
	if strings.HasPrefix(target, "//") {
		request.URL.Opaque = "//" + request.Host + request.URL.Opaque
	}
	request.URL.ForceQuery = strings.HasSuffix(target, "?")
	for i := 0; i < len(headers); i += 2 {
		request.Header[headers[i]] = append(request.Header[headers[i]], headers[i+1])
	}
	request.Host = request.Header.Get("Host")
	return request
}

func (r *rig) open(request *http.Request) (*http.Response, error) {
	return (&http.Transport{DisableKeepAlives: true, DisableCompression: true}).RoundTrip(request)
}

func (r *rig) do(request *http.Request) page {
	response, err := r.open(request)
	if err != nil {
		return page{body: "no answer"}
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		body = append(body, " (cut)"...)
	}
	return page{response.StatusCode, response.Header, string(body)}
}

func (r *rig) send(call string, headers ...string) page {
	return r.do(r.request(call, nil, headers...))
}

func (r *rig) want(want, call string, headers ...string) page {
	r.Helper()
	got := r.send(call, headers...)
	r.expect(fmt.Sprint(call, " ", headers), got.String(), want)
	return got
}

func (r *rig) expect(what string, got, want any) {
	r.Helper()
	testenv.EqualText(r, what, got, want)
}

func (r *rig) await(prefix, call string) {
	r.Helper()
	testenv.Eventually(r, call+" to give "+prefix, func() bool { return strings.HasPrefix(r.send(call).String(), prefix) })
}
