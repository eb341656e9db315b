package httpapi

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/filewatch"
	"github.com/weirhq/weir/internal/frontend/envoy"
	"github.com/weirhq/weir/internal/frontend/envoyconfig"
	"github.com/weirhq/weir/internal/frontend/forwardauth"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/reload"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
)

// rig is a server on a clock that the test moves.
type rig struct {
	*testing.T
	api    *API
	server *httptest.Server
	now    atomic.Int64
}

func newRig(t *testing.T, limits string, options Options, counters store.Store) *rig {
	r := &rig{T: t}
	r.now.Store(time.Date(2031, 3, 3, 0, 0, 0, 0, time.UTC).UnixMicro())
	p, err := policy.Parse([]byte("{baseline: none, units: {usd: {decimals: 6}}, limits: [" + limits + "]}"))
	if err == nil && counters == nil {
		counters, err = memory.Open(memory.Options{Clock: r.now.Load})
	}
	if err != nil {
		t.Fatal(err)
	}
	current, err := reload.Start(engine.Options{Store: counters, Policy: p})
	if err != nil {
		t.Fatal(err)
	}
	service := envoy.New(envoy.Options{Engine: current.Engine})
	files, _ := envoyconfig.Parse([]filewatch.File{{Content: []byte("{domain: d, descriptors: [{key: k, rate_limit: {unit: year, requests_per_unit: 1}}]}")}}, false)
	service.SetConfig(files)
	options.Engine, options.ForwardAuth, options.EnvoyJSON = current.Engine, &forwardauth.Handler{Policy: current}, service.AnswerJSON
	r.api = New(options)
	r.server = httptest.NewServer(r.api)
	t.Cleanup(func() {
		r.server.Close()
		current.Close()
		_ = counters.Close()
	})
	return r
}

type reply struct {
	status int
	header http.Header
	body   string
}

// send takes headers as names and values in turn.
func (r *rig) send(method, path, body string, headers ...string) reply {
	r.Helper()
	request, err := http.NewRequestWithContext(r.Context(), method, r.server.URL+path, strings.NewReader(body))
	if err != nil {
		r.Fatal(err)
	}
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	return r.do(request)
}

func (r *rig) do(request *http.Request) reply {
	r.Helper()
	response, err := r.server.Client().Do(request)
	if err != nil {
		r.Fatal(err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		r.Fatal(err)
	}
	return reply{response.StatusCode, response.Header, string(body)}
}

func (r *rig) post(path, body string, headers ...string) reply {
	r.Helper()
	return r.send(http.MethodPost, path, body, headers...)
}

func (r *rig) check(body string) wire.Answer {
	r.Helper()
	return decode[wire.Answer](r, r.post(wire.CheckPath, body))
}

func decode[T any](t testing.TB, from reply) (value T) {
	t.Helper()
	decoder := json.NewDecoder(strings.NewReader(from.body))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&value); err != nil {
		t.Fatalf("%v in %s", err, from.body)
	}
	return value
}
