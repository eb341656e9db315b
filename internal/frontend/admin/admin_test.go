package admin

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/getkin/kin-openapi/openapi3"

	"github.com/weirhq/weir/internal/agent/stats"
	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/authtoken"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/gateway"
	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/reload"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/queue/broker/embeddedbroker"
	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/internal/testenv/schemas"
)

type rig struct {
	*testing.T
	api    *API
	mux    *http.ServeMux
	tokens map[string]string
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	plane, err := control.Open(control.Options{DataDir: t.TempDir(), RootToken: "root"})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = plane.Close() })
	logger := slog.New(slog.DiscardHandler)
	dir := t.TempDir()
	counters, _ := memory.Open(memory.Options{})
	inForce, _ := reload.Start(engine.Options{Store: counters, Policy: policy.Empty()})
	t.Cleanup(func() { inForce.Close(); _ = counters.Close() })
	g := gateway.New(gateway.Options{Logger: logger, Queues: gateway.Queues{Open: func() (broker.Broker, error) {
		return embeddedbroker.Open(embeddedbroker.Options{Dir: dir})
	}}, Policy: inForce})
	t.Cleanup(g.Close)
	routes, err := config.Parse(t.TempDir(), []byte(`{upstreams: {u: {url: "http://127.0.0.1:1"}}, routes: [{name: r, match: {path: "/{id}"}, upstream: u, cache: {valid_ids: {file: ids}}, queue: {rate: 9/s, attempts: 1}}]}`))
	if err != nil || g.Load(routes) != nil {
		t.Fatal(err)
	}
	r := &rig{t, &API{Plane: plane, Engine: inForce.Engine, Gateway: g, Logger: logger}, http.NewServeMux(), map[string]string{"root": "root", "none": "", "wrong": "weir_x"}}
	r.api.Register(r.mux)
	for _, name := range []string{"viewer", "editor", "approver", "admin", "node", "revoked"} {
		var made control.Token
		got := r.send("root", "POST /v1/tokens", fmt.Sprintf(`{"name": "a-%s", "role": %q}`, name, strings.Replace(name, "revoked", "admin", 1)))
		if err := json.Unmarshal(got.Body.Bytes(), &made); err != nil || made.Secret == "" {
			t.Fatal(got.Body, err)
		}
		r.tokens[name] = made.Secret
	}
	r.send("root", "DELETE /v1/tokens/a-revoked", "")
	return r
}

func (r *rig) request(who, call, body string) *http.Request {
	method, path, _ := strings.Cut(call, " ")
	request := httptest.NewRequest(method, path, strings.NewReader(body))
	request.Header.Set(authtoken.Header, r.tokens[who])
	return request
}

func (r *rig) send(who, call, body string) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	r.mux.ServeHTTP(w, r.request(who, call, body))
	return w
}

// Who may call each route is written out here, apart from the code.
const (
	readers   = "viewer editor approver admin"
	editors   = "editor approver admin"
	approvers = "approver admin"
	admins    = "admin"
	nodes     = "node admin"
)

var allowed = map[string]string{
	"GET /v1/policy": readers, "GET /v1/policy/status": readers, "POST /v1/policy/diff": readers, "GET /v1/policy/versions": readers,
	"GET /v1/policy/versions/{version}": readers, "POST /v1/policy/versions": editors, "POST /v1/policy/versions/{version}/approve": approvers,
	"POST /v1/policy/versions/{version}/reject": approvers, "POST /v1/policy/versions/{version}/promote": editors, "POST /v1/policy/apply": admins,
	"POST /v1/policy/rollback": editors, "GET /v1/policy/rollback": readers, "POST /v1/denials/{id}/confirm": readers,
	"GET /v1/exemptions": readers, "POST /v1/exemptions": editors, "POST /v1/exemptions/{id}/approve": approvers, "POST /v1/exemptions/{id}/reject": approvers,
	"POST /v1/exemptions/{id}/revoke": editors,
	"GET /v1/tables":                  readers, "GET /v1/tables/{table}/rows": readers, "POST /v1/tables/{table}/find": readers, "POST /v1/tables/{table}/rows": editors,
	"POST /v1/tables/{table}/import": editors,
	"GET /v1/tokens":                 admins, "POST /v1/tokens": admins, "DELETE /v1/tokens/{name}": admins,
	"GET /v1/forces": readers, "POST /v1/forces": editors, "GET /v1/gateway": readers, "POST /v1/gateway/purge": editors, "POST /v1/gateway/ids": editors,
	"GET /v1/queues": readers, "POST /v1/queues/{route}/pause": editors, "POST /v1/queues/{route}/resume": editors,
	"GET /v1/queues/{route}/dead": editors, "POST /v1/queues/{route}/redrive": editors, "POST /v1/queues/{route}/discard": admins,
	"GET /v1/whoami": readers, "POST /v1/policy/validate": readers, "GET /v1/traffic": readers, "GET /v1/nodes": readers, "GET /v1/report": readers, "POST /v1/explain": readers,
	"POST /v1/denials/search": readers, "GET /v1/denials/{id}": readers, "POST /v1/denials/{id}/mark": editors, "POST /v1/counters/reset": editors,
	"GET /v1/usage": readers, "GET /v1/audit": readers, "GET /v1/backup": admins, "POST /v1/fleet/watch": nodes, "POST /v1/fleet/report": nodes,
}

func TestEveryRouteAgainstEveryRole(t *testing.T) {
	r := newRig(t)
	fill := strings.NewReplacer("{version}", "99", "{id}", "99", "{table}", "t", "{name}", "nobody", "{route}", "r")
	if len(r.api.routes()) != len(allowed) {
		t.Errorf("there are %d routes, and the table has %d", len(r.api.routes()), len(allowed))
	}
	for _, route := range r.api.routes() {
		for _, who := range []string{"none", "wrong", "revoked", "viewer", "editor", "approver", "admin", "node"} {
			got, want := r.send(who, fill.Replace(route.pattern), "").Code, http.StatusForbidden
			if who == "none" || who == "wrong" || who == "revoked" {
				want = http.StatusUnauthorized
			}
			if may := slices.Contains(strings.Fields(allowed[route.pattern]), who); may && !slices.Contains([]int{200, 400, 404, 409}, got) || !may && got != want {
				t.Errorf("%s as %s: got %d", route.pattern, who, got)
			}
		}
	}
	// Past 60, refusals are only counted.
	for who, want := range map[string]int{"(anonymous)": min(2*len(allowed), 60), "a-revoked": len(allowed), "a-node": len(allowed) - 2 + 1} {
		page, err := r.api.Plane.Entries(t.Context(), control.Filter{Actor: who, Action: "call_refused", Most: 1000})
		if len(page.Entries) != want || err != nil {
			t.Errorf("%d of %s's refusals are audited, want %d: %v", len(page.Entries), who, want, err)
		}
	}
}

func TestSecretsTypedInTheWrongPlaceStayOutOfTheAuditLog(t *testing.T) {
	r := newRig(t)
	secret := r.tokens["admin"]
	for _, c := range [][2]string{
		{"DELETE /v1/tokens/" + secret}, {"POST /v1/tables/hush/rows", `{"remove": ["k"]}`}, {"POST /v1/policy/versions/" + secret + "/approve"},
		{"POST /v1/tokens", `{"role": "viewer", "name": "` + secret + `"}`}, {"POST /v1/policy/versions/7/approve"},
	} {
		r.send("root", c[0], c[1])
	}
	log := r.send("viewer", "GET /v1/audit", "").Body.String()
	if strings.Count(log, "call_refused") != 5 || strings.Contains(log, secret) || strings.Contains(log, "hush") || !strings.Contains(log, "versions/7/approve") {
		t.Error(log)
	}
}

func (r *rig) conforms(what string, content *openapi3.MediaType, body []byte) {
	var value any
	schemas.CloseObjects(content.Schema)
	if err := json.Unmarshal(body, &value); err != nil {
		r.Fatal(what, err)
	} else if err := content.Schema.Value.VisitJSON(value); err != nil {
		r.Errorf("%s: %.400v", what, err)
	}
}

// deny gives the id of a denial, and a node's report with it.
func (r *rig) deny() (id, report string) {
	p, _ := policy.Parse([]byte("limits: [{name: a, per: user, rate: 1/h}]"))
	r.api.Engine.SetPolicy(p)
	recorder := stats.New(stats.Options{Node: "n", History: true})
	defer recorder.Close()
	call := &engine.Call{Request: engine.Request{Attributes: []string{"user", "u", "tenant", "t"}}}
	for range 10 {
		if err := r.api.Engine.Decide(r.Context(), call); err != nil {
			r.Fatal(err)
		}
		recorder.Decided(r.Context(), call)
	}
	text, _ := json.Marshal(fleet.Report{Instance: "i", Status: fleet.Status{Name: "n"}, Slice: recorder.Next(engine.Burn{}, false), Detail: &fleet.Detail{}, Sent: time.Now()})
	return call.Decision.ID.String(), string(text)
}

func TestOpenAPIDescribesEveryRoute(t *testing.T) {
	r := newRig(t)
	document, err := openapi3.NewLoader().LoadFromFile("../httpapi/openapi.yaml")
	if err != nil {
		t.Fatal(err)
	}
	unseen := map[string]*openapi3.Operation{}
	for path, item := range document.Paths.Map() {
		for method, operation := range item.Operations() {
			if slices.Contains(operation.Tags, "admin") && path != wire.StatusPath {
				unseen[method+" "+path] = operation
			}
		}
	}
	operations := maps.Clone(unseen)
	for _, route := range r.api.routes() {
		if o := operations[route.pattern]; o == nil || o.Extensions["x-role"] != string(route.role) {
			t.Fatalf("%s is not documented with its role", route.pattern)
		}
	}
	proposal := func(rate string) string {
		return `{"source": "{owner: o, lookup: {table: t, by: key}, limits: [{name: a, per: user, rate: ` + rate + `}]}", "reason": "why"`
	}
	const exemption = `{"match": {"user": ["u"]}, "limits": ["a"], "owner": "o", "reason": "why", "seconds": 60}`
	r.api.Gateway.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/7", nil))
	denial, report := r.deny()
	testenv.Eventually(t, "a dead job to list", func() bool {
		return strings.Contains(r.send("root", "GET /v1/queues/r/dead", "").Body.String(), "failed")
	})
	for _, step := range [][3]string{
		{"editor", "POST /v1/queues/r/pause", `{"reason": "why"}`}, {"viewer", "GET /v1/queues"}, {"editor", "POST /v1/queues/r/resume", `{}`},
		{"editor", "GET /v1/queues/r/dead?after=0&limit=5"}, {"editor", "POST /v1/queues/r/redrive", `{"ids": ["x"]}`}, {"root", "POST /v1/queues/r/discard", `{"ids": ["x"], "reason": "why"}`},
		{"root", "POST /v1/policy/apply", proposal("9/s") + `, "base": 1, "owner": "me"}`},
		{"editor", "POST /v1/policy/versions", proposal("5/s") + "}"},
		{"editor", "POST /v1/policy/versions", proposal("6/s") + `, "effective_at": "2099-01-01T00:00:00Z"}`},
		{"editor", "POST /v1/policy/versions", proposal("fast") + "}"},
		{"editor", "POST /v1/policy/versions/3/promote", `{"to": "shadow"}`},
		{"approver", "POST /v1/policy/versions/3/approve", `{"reason": "fine"}`},
		{"editor", "POST /v1/policy/versions/3/promote", `{"to": "canary", "by": "user", "percent": 2.5, "include": ["u"], "error_budget": 1}`},
		{"node", "POST /v1/fleet/report", report},
		{"viewer", "GET /v1/whoami"}, {"viewer", "GET /v1/traffic?last=1h"}, {"viewer", "GET /v1/nodes"}, {"viewer", "GET /v1/report"}, {"viewer", "GET /v1/report?version=2&window=1d"},
		{"viewer", "GET /v1/report?format=csv"}, {"viewer", "POST /v1/policy/validate", `{"source": "limits: [{name: a, rate: 1/s}]"}`},
		{"viewer", "POST /v1/explain", `{"attributes": {"user": "u"}, "cost": {"requests": 2}}`}, {"editor", "POST /v1/denials/" + denial + "/mark", `{"reason": "why"}`},
		{"viewer", "GET /v1/denials/" + denial}, {"viewer", "POST /v1/denials/search", `{"attributes": {"user": "u"}, "max": 5}`},
		{"editor", "POST /v1/counters/reset", `{"denial": "` + denial + `", "reason": "why"}`},
		{"node", "POST /v1/fleet/report", `{"instance": "i", "status": {"name": "n", "version": 2, "refusal": "old"}, "events": [{"id": "1", "details": {}}]}`},
		{"node", "POST /v1/fleet/report", fmt.Sprintf(`{"instance": "i", "status": {"name": "n", "version": 2}, "usage": [{"source": "s", "number": 1, "rows": [{"hour": %d, "unit": "usd", "money": 5}]}]}`, time.Now().Unix()/3600)},
		{"viewer", "GET /v1/usage?since=2020-01-01T00:00:00Z&by=day,tenant,model,route,upstream"},
		{"viewer", "GET /v1/policy/status"}, {"viewer", "GET /v1/policy"}, {"viewer", "GET /v1/policy/versions?before=9&limit=5"}, {"viewer", "GET /v1/policy/versions/4"},
		{"viewer", "POST /v1/policy/diff", `{"from": 2, "to": 3}`},
		{"approver", "POST /v1/policy/versions/4/reject", `{}`},
		{"viewer", "GET /v1/policy/rollback"}, {"viewer", "POST /v1/denials/" + denial + "/confirm", `{"attributes": {"user": "u"}}`},
		{"editor", "POST /v1/policy/rollback", `{"from": 3, "reason": "why"}`},
		{"editor", "POST /v1/exemptions", exemption}, {"editor", "POST /v1/exemptions", exemption},
		{"approver", "POST /v1/exemptions/1/approve", `{}`}, {"approver", "POST /v1/exemptions/2/reject", `{}`}, {"editor", "POST /v1/exemptions/1/revoke", `{}`},
		{"viewer", "GET /v1/exemptions?all=true"},
		{"editor", "POST /v1/tables/t/import?replace=true&reason=why", "key,user\nk,u\n"},
		{"editor", "POST /v1/tables/t/rows", `{"set": [{"key": "j", "cells": {"user": "v"}}], "remove": ["k"], "reason": "why"}`},
		{"viewer", "POST /v1/tables/t/find", `{"key": "j"}`}, {"viewer", "GET /v1/tables/t/rows?after=a"}, {"viewer", "GET /v1/tables"},
		{"editor", "POST /v1/forces", `{"route": "r", "state": "degraded", "seconds": 60, "reason": "why"}`}, {"viewer", "GET /v1/forces"},
		{"editor", "POST /v1/forces", `{"route": "r", "state": "auto"}`}, {"viewer", "GET /v1/gateway"},
		{"editor", "POST /v1/gateway/purge", `{"route": "r", "paths": ["/7"], "reason": "why"}`}, {"editor", "POST /v1/gateway/ids", `{"route": "r", "ids": ["7"]}`},
		{"root", "POST /v1/tokens", `{"name": "x", "role": "viewer"}`}, {"root", "DELETE /v1/tokens/x"}, {"root", "GET /v1/tokens"},
		{"viewer", "GET /v1/audit?latest=true&since=2020-01-01T00:00:00Z"}, {"root", "GET /v1/backup"},
		{"node", "POST /v1/fleet/watch", `{"needs_release": true}`},
	} {
		_, pattern := r.mux.Handler(r.request(step[0], step[1], ""))
		got, operation := r.send(step[0], step[1], step[2]), operations[pattern]
		response := operation.Responses.Default()
		if got.Code == http.StatusOK {
			response = operation.Responses.Status(got.Code)
			delete(unseen, pattern)
		} else if !strings.Contains(step[2], "fast") {
			t.Fatal(step, got.Body)
		}
		kind, _, _ := strings.Cut(got.Header().Get("Content-Type"), ";")
		if content := response.Value.Content[kind]; content == nil {
			t.Errorf("%s answers with the undocumented type %s", pattern, kind)
		} else if strings.HasSuffix(kind, "json") {
			r.conforms(pattern, content, got.Body.Bytes())
		}
		if strings.HasPrefix(step[2], "{") {
			r.conforms(pattern, operation.RequestBody.Value.Content["application/json"], []byte(step[2]))
		}
	}
	for pattern := range unseen {
		t.Errorf("%s is documented, and never succeeded", pattern)
	}
}

func TestBadCallsSayWhy(t *testing.T) {
	r := newRig(t)
	for _, c := range [][3]string{
		{"POST /v1/policy/rollback", `{"form": 2}`, `400 the body is not valid: unknown field "form"`},
		{"POST /v1/policy/rollback", `{"from": "2"}`, "400 from cannot be a JSON string"},
		{"POST /v1/policy/rollback", `{} {}`, "400 the body goes on"},
		{"POST /v1/policy/rollback", "\ufeff{}", "409 no version was enforced before"},
		{"POST /v1/policy/rollback", strings.Repeat(" ", maxBodySize+1), "413 the body is larger than 8 MiB"},
		{"POST /v1/policy/versions/x/approve", "", "400 version must be a whole number"},
		{"POST /v1/policy/versions/1/promote", `{"to": "scheduled"}`, "400 promote to shadow"},
		{"POST /v1/forces", `{"upstream": "v", "state": "open", "seconds": 1, "reason": "why"}`, `404 no gateway has the upstream "v"; did you mean "u"?`},
		{"POST /v1/forces", `{"upstream": "u", "state": "open", "reason": "why"}`, "400 a force must end"},
		{"POST /v1/forces", `{"route": "r", "state": "open", "seconds": 1, "reason": "why"}`, "400 a route's state is degraded or auto"},
		{"POST /v1/forces", `{"route": "r", "state": "auto"}`, "409 route r is not forced"},
		{"GET /v1/denials/7", "", "400 a decision's id has 32 hex digits"},
		{"GET /v1/denials/00000000000000000000000000000001", "", "404 that decision was made at 1970-01-01T00:00:00Z, and denials are kept for 1 week"},
		{"GET /v1/traffic?last=soon", "", "400 last must be a length of time"},
		{"GET /v1/traffic?last=90d", "", "400 the span must be from a minute to 30 days"},
		{"GET /v1/report?version=9", "", "404 there is no version 9"},
		{"POST /v1/counters/reset", `{"reason": "why"}`, "400 name a denial, or a limit"},
		{"POST /v1/counters/reset", `{"limit": "a", "reason": "why"}`, `400 in version 1, no limit named "a" applies`},
		{"POST /v1/explain", `{"cost": {"requests": 0.5}}`, `400 the cost in "requests" is finer`},
		{"POST /v1/gateway/purge", "", "400 name paths, a route, or both"},
		{"POST /v1/gateway/purge", `{"paths": ["/a/b"]}`, `400 "/a/b" is on no route with a cache`},
		{"POST /v1/gateway/purge", `{"paths": ["/*"]}`, `400 "/*" is not one path`},
		{"POST /v1/gateway/ids", `{"route": "s", "ids": ["7"]}`, `400 there is no route "s"`},
		{"POST /v1/queues/s/pause", "", `404 there is no route with a queue named "s"; did you mean "r"?`},
		{"POST /v1/queues/r/redrive", "", "400 give from 1 to 1000 ids"},
		{"GET /v1/audit?actr=a", "", `400 unknown parameter "actr"; did you mean "actor"?`},
		{"GET /v1/audit?since=today", "", "400 since must be a time"},
		{"GET /v1/audit?limit=1001", "", "400 limit must be a whole number from 1 to 1000"},
	} {
		var problem httperr.Problem
		_ = json.Unmarshal(r.send("root", c[0], c[1]).Body.Bytes(), &problem)
		if got := fmt.Sprint(problem.Status, " ", problem.Detail); !strings.HasPrefix(got, c[2]) {
			t.Errorf("%s: got %s, want %s", c[0], got, c[2])
		}
	}
}
