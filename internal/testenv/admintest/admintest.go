// Package admintest runs the admin API for the tests of admin and e2e/openapi.
package admintest

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/base/authtoken"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/frontend/admin"
	"github.com/weirhq/weir/internal/gateway"
	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/reload"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/queue/broker/embeddedbroker"
	"github.com/weirhq/weir/internal/testenv"
)

// gatewayFile has one route, r, with a cache and a queue. Nothing listens at its upstream.
const gatewayFile = `
upstreams: {u: {url: "http://127.0.0.1:1"}}
routes:
  - {name: r, match: {path: "/{id}"}, upstream: u, cache: {valid_ids: {file: ids}}, queue: {rate: 9/s, attempts: 1}}`

// Rig calls an admin API in-process, with no listener.
type Rig struct {
	*testing.T
	API *admin.API
	Mux *http.ServeMux
	// Gateway is the API's gateway, or nil if NewRig did not make the rig.
	Gateway *gateway.Gateway
	// Tokens has the secret of each caller, by the name that Send takes.
	Tokens map[string]string
}

// Serve returns a rig for the API, whose control plane must have the root token "root". The rig's
// callers are root, none (who sends no token) and wrong (who sends an unknown token).
func Serve(t *testing.T, api *admin.API) *Rig {
	tokens := map[string]string{"root": "root", "none": "", "wrong": "weir_x"}
	r := &Rig{T: t, API: api, Mux: http.NewServeMux(), Tokens: tokens}
	api.Register(r.Mux)
	return r
}

// NewRig marks the test as parallel, and serves an API with a control plane, an engine and a
// gateway. Besides the callers of Serve, it has one named after each role, and one named revoked.
func NewRig(t *testing.T) *Rig {
	t.Parallel()
	plane, err := control.Open(control.Options{DataDir: t.TempDir(), RootToken: "root"})
	testenv.NoError(t, err)
	t.Cleanup(func() { _ = plane.Close() })
	logger := slog.New(slog.DiscardHandler)
	dir := t.TempDir()
	counters, err := memory.Open(memory.Options{})
	testenv.NoError(t, err)
	inForce, err := reload.Start(engine.Options{Store: counters, Policy: policy.Empty()})
	testenv.NoError(t, err)
	t.Cleanup(func() {
		inForce.Close()
		_ = counters.Close()
	})
	openBroker := func() (broker.Broker, error) { return embeddedbroker.Open(embeddedbroker.Options{Dir: dir}) }
	g := gateway.New(gateway.Options{Logger: logger, Queues: gateway.Queues{Open: openBroker}, Policy: inForce})
	t.Cleanup(g.Close)
	routes, err := config.Parse(t.TempDir(), []byte(gatewayFile))
	testenv.NoError(t, err)
	testenv.NoError(t, g.Load(routes))

	r := Serve(t, &admin.API{Plane: plane, Engine: inForce.Engine, Gateway: g, Logger: logger})
	r.Gateway = g
	for _, role := range []string{"viewer", "editor", "approver", "admin", "node"} {
		r.addCaller(role, role)
	}
	r.addCaller("revoked", "admin")
	r.Send("root", "DELETE /v1/tokens/a-revoked", "")
	return r
}

// addCaller creates a token with the role. The token's name is the caller's with "a-" before it.
func (r *Rig) addCaller(name, role string) {
	got := r.Send("root", "POST /v1/tokens", fmt.Sprintf(`{"name": "a-%s", "role": %q}`, name, role))
	var made control.Token
	if err := json.Unmarshal(got.Body.Bytes(), &made); err != nil || made.Secret == "" {
		r.Fatal(got.Body, err)
	}
	r.Tokens[name] = made.Secret
}

// Request builds a request with the token of the caller who. call is a method and a path, such as
// "GET /v1/policy".
func (r *Rig) Request(who, call, body string) *http.Request {
	method, path, _ := strings.Cut(call, " ")
	request := httptest.NewRequest(method, path, strings.NewReader(body))
	request.Header.Set(authtoken.Header, r.Tokens[who])
	return request
}

// Send serves the request that Request builds, and returns the response.
func (r *Rig) Send(who, call, body string) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	r.Mux.ServeHTTP(w, r.Request(who, call, body))
	return w
}
