package admin_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v4"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/frontend/admin"
	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/internal/testenv/admintest"
)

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
	r := admintest.NewRig(t)
	fill := strings.NewReplacer("{version}", "99", "{id}", "99", "{table}", "t", "{name}", "nobody", "{route}", "r")
	routes := admin.RolesByPattern(r.API)
	if len(routes) != len(allowed) {
		t.Errorf("there are %d routes, and the table has %d", len(routes), len(allowed))
	}
	for pattern := range routes {
		for _, who := range []string{"none", "wrong", "revoked", "viewer", "editor", "approver", "admin", "node"} {
			got, want := r.Send(who, fill.Replace(pattern), "").Code, http.StatusForbidden
			if who == "none" || who == "wrong" || who == "revoked" {
				want = http.StatusUnauthorized
			}
			if may := slices.Contains(strings.Fields(allowed[pattern]), who); may && !slices.Contains([]int{200, 400, 404, 409}, got) || !may && got != want {
				t.Errorf("%s as %s: got %d", pattern, who, got)
			}
		}
	}
	// Past 60, refusals are only counted.
	for who, want := range map[string]int{"(anonymous)": min(2*len(allowed), 60), "a-revoked": len(allowed), "a-node": len(allowed) - 2 + 1} {
		page, err := r.API.Plane.Entries(t.Context(), control.Filter{Actor: who, Action: "call_refused", Most: 1000})
		if len(page.Entries) != want || err != nil {
			t.Errorf("%d of %s's refusals are audited, want %d: %v", len(page.Entries), who, want, err)
		}
	}
}

// e2e/openapi holds each route's requests and responses to the same document.
func TestEveryRouteIsDocumentedWithItsRole(t *testing.T) {
	r := admintest.NewRig(t)
	var document struct {
		Paths map[string]map[string]any
	}
	testenv.NoError(t, yaml.Unmarshal(testenv.Must[[]byte](t)(os.ReadFile("../httpapi/openapi.yaml")), &document))
	for pattern, role := range admin.RolesByPattern(r.API) {
		method, path, _ := strings.Cut(pattern, " ")
		operation, _ := document.Paths[path][strings.ToLower(method)].(map[string]any)
		tags, _ := operation["tags"].([]any)
		if operation["x-role"] != role || !slices.Contains(tags, "admin") || path == wire.StatusPath {
			t.Errorf("%s is not documented as an admin route with its role", pattern)
		}
	}
}

func TestSecretsTypedInTheWrongPlaceStayOutOfTheAuditLog(t *testing.T) {
	r := admintest.NewRig(t)
	secret := r.Tokens["admin"]
	for _, c := range [][2]string{
		{"DELETE /v1/tokens/" + secret}, {"POST /v1/tables/hush/rows", `{"remove": ["k"]}`}, {"POST /v1/policy/versions/" + secret + "/approve"},
		{"POST /v1/tokens", `{"role": "viewer", "name": "` + secret + `"}`}, {"POST /v1/policy/versions/7/approve"},
	} {
		r.Send("root", c[0], c[1])
	}
	log := r.Send("viewer", "GET /v1/audit", "").Body.String()
	if strings.Count(log, "call_refused") != 5 || strings.Contains(log, secret) || strings.Contains(log, "hush") || !strings.Contains(log, "versions/7/approve") {
		t.Error(log)
	}
}

func TestBadCallsSayWhy(t *testing.T) {
	r := admintest.NewRig(t)
	for _, c := range [][3]string{
		{"POST /v1/policy/rollback", `{"form": 2}`, `400 the body is not valid: unknown field "form"`},
		{"POST /v1/policy/rollback", `{"from": "2"}`, "400 from cannot be a JSON string"},
		{"POST /v1/policy/rollback", `{} {}`, "400 the body goes on"},
		{"POST /v1/policy/rollback", "\ufeff{}", "409 no version was enforced before"},
		{"POST /v1/policy/rollback", strings.Repeat(" ", 8<<20+1), "413 the body is larger than 8 MiB"},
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
		_ = json.Unmarshal(r.Send("root", c[0], c[1]).Body.Bytes(), &problem)
		if got := fmt.Sprint(problem.Status, " ", problem.Detail); !strings.HasPrefix(got, c[2]) {
			t.Errorf("%s: got %s, want %s", c[0], got, c[2])
		}
	}
}

func TestAChangeOfATableWarnsIfItsOwnNodeRefuses(t *testing.T) {
	r := admintest.NewRig(t)
	const source = `{owner: me, lookup: {by: key, table: t}, limits: [{name: a, per: user, rate: 1/s}]}`
	draft := fmt.Sprintf(`{"source": %q, "base": 1, "reason": "why"}`, source)
	if got := r.Send("root", "POST /v1/policy/apply", draft); got.Code != http.StatusOK {
		t.Fatal(got.Body)
	}
	r.API.Await = func(context.Context, int64) fleet.Status { return fleet.Status{Name: "n", Refusal: "it cannot"} }
	for call, body := range map[string]string{
		"POST /v1/tables/t/import": "key,user,spare\nk,u,x\n",
		"POST /v1/tables/t/rows":   `{"set": [{"key": "j", "cells": {"user": "v", "spare": "x"}}]}`,
	} {
		var done control.Edited
		testenv.NoError(t, json.Unmarshal(r.Send("editor", call, body).Body.Bytes(), &done))
		testenv.EqualText(t, call, done.Warnings, `[the policy does not use the column "spare" n: it cannot]`)
	}
}
