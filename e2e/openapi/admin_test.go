package openapi

import (
	"encoding/json"
	"fmt"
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
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/internal/testenv/admintest"
)

func conforms(r *admintest.Rig, what string, content *openapi3.MediaType, body []byte) {
	var value any
	closeObjects(content.Schema)
	if err := json.Unmarshal(body, &value); err != nil {
		r.Fatal(what, err)
	} else if err := content.Schema.Value.VisitJSON(value); err != nil {
		r.Errorf("%s: %.400v", what, err)
	}
}

// deny gives the id of a denial, and a node's report with it.
func deny(r *admintest.Rig) (id, report string) {
	p, _ := policy.Parse([]byte("limits: [{name: a, per: user, rate: 1/h}]"))
	r.API.Engine.SetPolicy(p)
	recorder := stats.New(stats.Options{Node: "n", History: true})
	defer recorder.Close()
	call := &engine.Call{Request: decision.Request{Attributes: []string{"user", "u", "tenant", "t"}}}
	for range 10 {
		if err := r.API.Engine.Decide(r.Context(), call); err != nil {
			r.Fatal(err)
		}
		recorder.Decided(r.Context(), call)
	}
	text, _ := json.Marshal(fleet.Report{Instance: "i", Status: fleet.Status{Name: "n"}, Slice: recorder.Next(decision.Burn{}, false), Detail: &fleet.Detail{}, Sent: time.Now()})
	return call.Decision.ID.String(), string(text)
}

// The package admin tests that each of its routes is in the document, with its role.
func TestOpenAPIDescribesEveryAdminRoute(t *testing.T) {
	r := admintest.NewRig(t)
	document, err := openapi3.NewLoader().LoadFromFile("../../internal/frontend/httpapi/openapi.yaml")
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
	proposal := func(rate string) string {
		return `{"source": "{owner: o, lookup: {table: t, by: key}, limits: [{name: a, per: user, rate: ` + rate + `}]}", "reason": "why"`
	}
	const exemption = `{"match": {"user": ["u"]}, "limits": ["a"], "owner": "o", "reason": "why", "seconds": 60}`
	r.Gateway.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/7", nil))
	denial, report := deny(r)
	testenv.Eventually(t, "a dead job to list", func() bool {
		return strings.Contains(r.Send("root", "GET /v1/queues/r/dead", "").Body.String(), "failed")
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
		_, pattern := r.Mux.Handler(r.Request(step[0], step[1], ""))
		got, operation := r.Send(step[0], step[1], step[2]), operations[pattern]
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
			conforms(r, pattern, content, got.Body.Bytes())
		}
		if strings.HasPrefix(step[2], "{") {
			conforms(r, pattern, operation.RequestBody.Value.Content["application/json"], []byte(step[2]))
		}
	}
	for pattern := range unseen {
		t.Errorf("%s is documented, and never succeeded", pattern)
	}
}
