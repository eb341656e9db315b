package e2e

import (
	"encoding/csv"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/testenv"
)

func (n *node) metricsText() string {
	return visit(n.t, "127.0.0.1", http.MethodGet, n.address("admin"), "/metrics").body
}

// metric sums the series of that name that have those labels.
func (n *node) metric(name string, labels ...string) (sum float64) {
	n.t.Helper()
	parser := expfmt.NewTextParser(model.LegacyValidation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(n.metricsText()))
	if err != nil {
		n.t.Fatal(err)
	}
	for _, series := range families["weir_"+name].GetMetric() {
		matches := true
		for pair := range slices.Chunk(labels, 2) {
			matches = matches && slices.ContainsFunc(series.Label, func(l *dto.LabelPair) bool { return l.GetName() == pair[0] && l.GetValue() == pair[1] })
		}
		if matches {
			sum += series.GetCounter().GetValue() + series.GetGauge().GetValue() + float64(series.GetHistogram().GetSampleCount())
		}
	}
	return sum
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}

func TestADenialOnAnyNodeIsExplainedMarkedAndReset(t *testing.T) {
	t.Parallel()
	for _, store := range []string{"memory", "redis"} {
		t.Run(store, func(t *testing.T) {
			t.Parallel()
			flags := []string{"--store", store}
			if store == "redis" {
				flags[1] = testenv.StartRedis(t).URL()
			}
			p, dir := startPlane(t, flags...), t.TempDir()
			p.apply("limits: [{name: chat, per: tenant, rate: 3/365day, algorithm: token_bucket}]")
			flags = append(flags, "--node-name", "far")
			token, support := p.token("nodes", "node"), p.token("support", "editor")
			n := p.follow(dir, token, flags...)
			first, last := n.ask("acme", 4), n.ask("acme", 200)
			contains(t, p.weir(support, "explain", first.ID), "on node far, under version 2, it was denied by chat, for tenant=acme", "3/365day (token_bucket)  1     0 ")
			contains(t, p.weir(support, "explain", last.ID), "denied by chat, for tenant=acme")
			contains(t, p.weir(support, "denial", "list", "tenant=acme", "--max", "1000"), first.ID)
			contains(t, p.weir(support, "explain", "tenant=globex"), "it would be allowed")

			p.weir(support, "denial", "mark", last.ID, "--reason", "our bug")
			contains(t, p.weir(support, "explain", last.ID), "support marked it as wrong", "our bug")
			testenv.Equal(t, "the metric", p.metric("false_denials_total"), 1)
			testenv.Eventually(t, "the report to count it", func() bool {
				return strings.Contains(p.weir(support, "report", "--format", "csv"), "2,before_and_after,tenant,acme,0,204,false_denials,,per_1000,,4.902,too_little_data")
			})

			mistyped, _ := command(t, p.dir, "reset", "--limit", "chat", "tenat=acme", "--reason", "a slip", "--admin", "http://"+p.address, "--token", support).CombinedOutput()
			contains(t, string(mistyped), "counts by tenant, which is not given")
			contains(t, p.weir(support, "denial", "list", `tenant="acme"`, "--limit", "chat", "--max", "1"), "tenant=acme")
			contains(t, p.weir(support, "reset", last.ID, "--reason", "our bug"), "the counter of chat for tenant=acme is reset")
			testenv.Eventually(t, "the reset", func() bool { return n.check(`{"peek": true, "attributes": {"tenant": "acme"}}`).Allowed })
			testenv.Equal(t, "left after one more", n.ask("acme", 1).Remaining.String(), "2")
			// A node that starts while the order stands must not carry it out again.
			n.Stop(os.Interrupt)
			n = p.follow(dir, token, flags...)
			p.awaitCurrent(2)
			testenv.Equal(t, "left after a restart", n.ask("acme", 1).Remaining.String(), "1")
			p.awaitAudit("action=counter_reset&actor=support")
			p.awaitAudit("action=denial_marked_wrong&actor=support")
		})
	}
}

func TestACanaryThatBurnsItsBudgetIsRolledBack(t *testing.T) {
	t.Parallel()
	redis := testenv.StartRedis(t)
	p := startPlane(t, "--store", redis.URL())
	const limits = "limits: [{name: chat, per: tenant, rate: %d/365day, algorithm: token_bucket}]"
	p.apply(fmt.Sprintf(limits, 40))
	token := p.token("nodes", "node")
	n := p.follow(t.TempDir(), token, "--store", redis.URL())
	library, err := weir.New(weir.Config{Control: &weir.Control{URLs: []string{"http://" + p.address}, Token: token, StartTimeout: time.Minute}, Store: redis.URL(), StoreTimeout: time.Minute, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		t.Fatal(err)
	}
	defer library.Close()
	n.ask("noisy", 40)
	p.weir(p.token("author", "editor"), "policy", "propose", testenv.File(t, "policy.yaml", "owner: ops\n"+fmt.Sprintf(limits, 5)), "--reason", "tighter")
	p.weir(rootToken, "policy", "approve", "3")
	p.weir(rootToken, "policy", "promote", "3", "--to", "canary", "--by", "tenant", "--include", "noisy,hurt", "--error-budget", "1%")
	p.awaitCurrent(3)

	// The old version would deny these too.
	testenv.Equal(t, "the noisy tenant's version", n.ask("noisy", 100).PolicyVersion, 3)
	n.ask("hurt", 11)
	status := p.await("the guard's count", func(s control.FleetStatus) bool { return s.Guard == nil || s.Guard.Whole.Requests == 111 })
	testenv.Equal(t, "within the budget", fmt.Sprint(status.Guard), "&{{111 6 10} {111 6 10}}")
	for range 5 {
		if _, err := library.Allow(t.Context(), weir.Request{Attrs: weir.Attrs{"tenant", "hurt"}}); err != nil {
			t.Fatal(err)
		}
	}
	p.await("the rollback", func(s control.FleetStatus) bool { return s.Rollout == nil })
	p.awaitCurrent(3)
	testenv.Equal(t, "the answer afterwards", n.check(`{"peek": true, "attributes": {"tenant": "hurt"}}`).PolicyVersion, 2)
	contains(t, p.weir(rootToken, "policy", "status"), "rolled back by itself: version 3", "denied 11 more of 116 requests")
	p.awaitAudit("action=error_budget_burned&actor=(weir)")
	testenv.Equal(t, "the canary's denials", n.metric("decisions_total", "version", "3", "result", "denied"), 106)
}

func TestHostileNamesStayText(t *testing.T) {
	t.Parallel()
	log := filepath.Join(t.TempDir(), "decisions.jsonl")
	p := startPlane(t, "--decision-log", log, "--decision-log-sample", "100%", "--log-level", "debug")
	const limits = `limits: [{name: "<i>=\"x\\", per: tenant, rate: 1/365day, algorithm: token_bucket}]`
	p.apply(limits)
	for _, tenant := range hostileTenants {
		body, _ := json.Marshal(map[string]any{"ticket": true, "attributes": map[string]string{"tenant": tenant, "route": tenant}})
		body, _ = json.Marshal(map[string]any{"ticket": p.check(string(body)).Ticket, "status": 200, "outcome": strings.ReplaceAll(tenant[:4], "two\n", "a\nb")})
		status, _ := p.send(http.MethodPost, wire.FinishPath, string(body))
		testenv.Equal(t, "finishing", status, http.StatusOK)
		id := p.ask(tenant, 1).ID
		p.weir(rootToken, "denial", "mark", id, "--reason", tenant)
		p.weir(rootToken, "reset", id, "--reason", tenant)
		contains(t, p.weir(rootToken, "explain", id), "tenant="+policy.Printable(tenant))
	}
	response, err := p.client.Post(p.url+wire.CheckPath, "", strings.NewReader(`{"cost": 2, "attributes": {"tenant": "a\r\nSet-Cookie: x"}}`))
	if err != nil || response.Body.Close() != nil {
		t.Fatal(err)
	}
	testenv.Equal(t, "the headers", fmt.Sprint(response.Header["Set-Cookie"], response.Header["Ratelimit"]), `[] ["<i>=\"x\\";r=1;t=0]`)
	testenv.Equal(t, "the metrics", p.metric("decisions_total", "limit", `<i>="x\`), 7)
	testenv.Equal(t, "a tenant in the metrics", regexp.MustCompile(`<script|1\+1|(?m)^lines`).FindString(p.metricsText()), "")

	for _, command := range []string{"report --by tenant", "report --by route", "denial list", "status", "audit"} {
		if text := p.weir(rootToken, strings.Fields(command)...); !strings.Contains(text, `two\nlines`) || strings.Contains(text, "two\nlines") || strings.Contains(text, "a\nb") {
			t.Errorf("weir %s:\n%s", command, text)
		}
	}
	for _, command := range []string{"report --format csv", "audit export --format csv"} {
		records, err := csv.NewReader(strings.NewReader(p.weir(rootToken, strings.Fields(command)...))).ReadAll()
		cells := slices.Concat(records...)
		if err != nil || !slices.ContainsFunc(cells, func(cell string) bool { return strings.Contains(cell, "=1+1") }) || slices.ContainsFunc(cells, func(cell string) bool { return strings.HasPrefix(cell, "=") }) {
			t.Errorf("weir %s: %v: %q", command, err, cells)
		}
	}
	p.Stop(os.Interrupt)
	testenv.Equal(t, "a broken line in the node's log", regexp.MustCompile(`(?m)^[^t\n].*`).FindString(p.Output()), "")
	content, _ := os.ReadFile(log)
	var logged []string
	for line := range strings.Lines(string(content)) {
		var x decision.Explanation
		if err := json.Unmarshal([]byte(line), &x); err != nil || x.PolicyVersion != 2 {
			t.Error(err, line)
		}
		logged = append(logged, x.Attributes["tenant"])
	}
	testenv.Equal(t, "the decision log", fmt.Sprint(slices.Compact(logged)), fmt.Sprint(append(hostileTenants, "a\r\nSet-Cookie: x")))
	replayed, err := command(t, p.dir, "replay", "--policy", testenv.File(t, "policy.yaml", limits), log).CombinedOutput()
	contains(t, fmt.Sprint(string(replayed), err), "3 allowed, 4 denied", `tenant="two\nlines"`, "<nil>")
}

func TestANodeOutlivesTheReaderOfItsDecisionLog(t *testing.T) {
	t.Parallel()
	reader, writer, err := os.Pipe()
	if err != nil || reader.Close() != nil {
		t.Fatal(err)
	}
	defer writer.Close()
	cmd := exec.CommandContext(t.Context(), "sh", "-c", "exec weir serve --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0 --grpc-listen off --decision-log - --decision-log-sample 100% >&3")
	cmd.Dir, cmd.ExtraFiles = t.TempDir(), []*os.File{writer}
	n := watchNode(t, cmd)
	n.ask("acme", 1)
	n.awaitLog("decision_log_failing")
	testenv.Eventually(t, "the count", func() bool { return n.metric("decision_log_dropped_total", "cause", "write_failed") == 1 })
	testenv.Equal(t, "the next answer", n.ask("acme", 1).Allowed, true)
}

func TestMetricsAlertsAndDashboardAgree(t *testing.T) {
	t.Parallel()
	promtool, redis := testenv.Program(t, "promtool"), testenv.StartRedis(t)
	file := testenv.File(t, "gateway.yaml", fmt.Sprintf(`
upstreams:
  shop: {url: %q, timeout: 1min, breaker: {error_count: 2, window: 1h, open_for: 1h}}
  model: {url: %q}
routes:
  - {name: model, match: {path: /v1/*}, upstream: model, llm: {prices: {models: {m: {input: 1, output: 4}}}}}
  - {name: orders, match: {method: POST}, upstream: shop, queue: {rate: 9/s}}
  - {name: pages, upstream: shop, cache: {ttl: 1h}, fallback: {static: {status: 200, body: sorry}}}`,
		startBackend(t, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Weir-Outcome", "bought")
			if r.URL.Path == "/bad" {
				w.WriteHeader(http.StatusBadGateway)
			}
		}), testenv.StartProvider(t).URL))
	p := startPlane(t, "--store", redis.URL(), "--gateway", file, "--gateway-listen", "127.0.0.1:0", "--decision-log", filepath.Join(t.TempDir(), "log"))
	p.apply(`limits: [{name: open, match: {tenant: open}, rate: 2/365day, on_store_failure: open}, {name: closed, match: {tenant: closed}, rate: 9/s, on_store_failure: closed},
  {name: leased, match: {tenant: leased}, rate: 9000/s, accuracy: leased}]`)
	p.ask("open", 3)
	for _, path := range []string{"/good", "/good", "/bad", "/bad", "/bad"} {
		testenv.Equal(t, "the outcome's header", p.visit(http.MethodGet, path).header.Get("Weir-Outcome"), "")
	}
	p.visit(http.MethodPost, "/order")
	response, err := p.client.Post(p.listener("gateway")+"/v1/chat/completions", "application/json", strings.NewReader(`{"model": "m", "messages": []}`))
	if err != nil || response.Body.Close() != nil || response.StatusCode != http.StatusOK {
		t.Fatal(err, response)
	}
	testenv.Eventually(t, "the tokens", func() bool { return p.metric("llm_tokens_total", "model", "m") > 0 && p.metric("llm_cost_total") > 0 })
	for series, want := range map[string]float64{
		"decisions_total": 10, "decisions_total limit open result allowed version 2": 2, "denials_total reason limit_exceeded": 1, "decision_duration_seconds": 10,
		"upstream_requests_total upstream shop status 5xx": 2, "upstream_requests_total status 2xx": 2, "upstream_duration_seconds upstream shop": 3,
		"breaker_state upstream shop state open": 1, "fallbacks_total route pages": 3, "fallbacks_total cause breaker_open": 1, "cache_hits_total": 1, "cache_misses_total": 1,
		"queue_depth": 1, "policy_version": 2, "store_up": 1, "store_errors_total": 0, "degraded_seconds_total": 0,
	} {
		testenv.Equal(t, series, p.metric(strings.Fields(series)[0], strings.Fields(series)[1:]...), want)
	}
	contains(t, p.weir(rootToken, "report", "--format", "csv"),
		"route,pages,0,5,upstream_5xx,,per_1000,,400,", "route,pages,0,5,overloads,,per_1000,,200,", "route,pages,0,5,outcome,bought,per_1000,,600,")

	p.ask("leased", 1)
	p.check(`{"cost": {"unheard_of": 1}}`)
	healthy := p.metricsText()
	redis.Stop(os.Kill)
	for _, tenant := range []string{"open", "closed", "leased"} {
		p.send(http.MethodPost, wire.CheckPath, `{"attributes": {"tenant": "`+tenant+`"}}`)
	}
	p.send(http.MethodPost, "/json", "{}")
	testenv.Eventually(t, "the outage to show", func() bool { return p.metric("store_up") == 0 && p.metric("degraded_seconds_total") > 0 })
	for _, mode := range []string{"open", "closed", "local"} {
		testenv.Equal(t, "failing "+mode, p.metric("degraded_decisions_total", "mode", mode), 1)
	}
	testenv.Equal(t, "store errors", p.metric("store_errors_total") >= 3, true)

	run := func(input string, args ...string) {
		cmd := exec.CommandContext(t.Context(), promtool, args...)
		cmd.Stdin = strings.NewReader(input)
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Errorf("promtool %v: %v: %s", args, err, output)
		}
	}
	run(healthy, "check", "metrics")
	run("", "test", "rules", "../deploy/prometheus/alerts_test.yml")
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	if err := json.Unmarshal([]byte(readText(t, "../deploy/grafana/dashboard.json")), &dashboard); err != nil {
		t.Fatal(err)
	}
	rules := "groups:\n- name: dashboard\n  rules:\n"
	for i, panel := range dashboard.Panels {
		for j, target := range panel.Targets {
			rules += fmt.Sprintf("  - {record: panel:p%d:t%d, expr: %q}\n", i, j, strings.ReplaceAll(target.Expr, "$__rate_interval", "1m"))
		}
	}
	run("", "check", "rules", testenv.File(t, "rules.yml", rules), "../deploy/prometheus/alerts.yml")
	served, documented := healthy+p.metricsText(), readText(t, "../docs/operations/metrics.md")
	for _, use := range regexp.MustCompile(`[^:](weir_\w+)`).FindAllStringSubmatch(rules+readText(t, "../deploy/prometheus/alerts.yml")+documented, -1) {
		if name := use[1]; !regexp.MustCompile(`(?m)^(# TYPE )?`+name+`\b`).MatchString(served) && !strings.HasPrefix(name, "weir_region_") && name != "weir_envoy_" {
			t.Errorf("no node serves %s", name)
		}
	}
	for _, family := range regexp.MustCompile(`# TYPE (weir_\w+)`).FindAllStringSubmatch(served, -1) {
		if !strings.HasPrefix(family[1], "weir_envoy_") && !strings.Contains(documented, "`"+family[1]+"`") {
			t.Errorf("%s is not documented", family[1])
		}
	}
}

func TestTracesJoinTheirCallers(t *testing.T) {
	t.Parallel()
	var mu sync.Mutex
	var spans []string
	names, sentOn := map[string]string{"00000000000000aa": "caller"}, ""
	endpoint := startBackend(t, func(_ http.ResponseWriter, r *http.Request) {
		var request collector.ExportTraceServiceRequest
		if body, _ := io.ReadAll(r.Body); r.URL.Path != "/v1/traces" || proto.Unmarshal(body, &request) != nil || strings.Contains(string(body), "acme") {
			t.Errorf("%s got %q", r.URL, body)
		}
		mu.Lock()
		defer mu.Unlock()
		for _, resource := range request.ResourceSpans {
			for _, span := range resource.ScopeSpans[0].Spans {
				names[hex.EncodeToString(span.SpanId)] = span.Name
				spans = append(spans, fmt.Sprintf("%x %s under %x", span.TraceId[15:], span.Name, span.ParentSpanId))
			}
		}
	})
	backend := startBackend(t, func(_ http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		sentOn = r.Header.Get("Traceparent")
	})
	n := startNode(t, t.TempDir(), append(gatewayFlags(t, backend, "{upstream: shop, cache: {ttl: 1h}}"), "--otlp-endpoint", endpoint, "--trace-sample", "0")...)
	parent := func(trace int, sampled string) string {
		return fmt.Sprintf("00-%032x-00000000000000aa-%s", trace, sampled)
	}
	for url, header := range map[string]string{n.url + wire.CheckPath: parent(1, "01"), n.url + wire.CheckPath + "?unsampled": parent(2, "00"), n.url + wire.CheckPath + "?none": "", n.listener("gateway"): parent(3, "01")} {
		request, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
		if strings.Contains(url, wire.CheckPath) {
			request, _ = http.NewRequestWithContext(t.Context(), http.MethodPost, url, strings.NewReader(`{"attributes": {"user": "acme"}}`))
		}
		request.Header.Set("Traceparent", header)
		if response, err := n.client.Do(request); err != nil || response.Body.Close() != nil {
			t.Fatal(err)
		}
	}
	if _, err := rls.NewRateLimitServiceClient(n.dial(nil)).ShouldRateLimit(metadata.AppendToOutgoingContext(t.Context(), "traceparent", parent(4, "01")),
		fromJSON(t, `{"domain": "d", "descriptors": [{"entries": [{"key": "user", "value": "acme"}]}]}`, &rls.RateLimitRequest{})); err != nil {
		t.Fatal(err)
	}
	testenv.Eventually(t, "the spans", func() bool {
		mu.Lock()
		defer mu.Unlock()
		return len(spans) >= 5
	})
	n.Stop(os.Interrupt)
	for i, span := range spans {
		spans[i] = span[:len(span)-16] + names[span[len(span)-16:]]
	}
	slices.Sort(spans)
	testenv.Equal(t, "the spans", strings.Join(spans, "\n"),
		"01 weir.decide under caller\n03 weir.decide under weir.gateway\n03 weir.gateway under caller\n03 weir.upstream under weir.gateway\n04 weir.decide under caller")
	testenv.Equal(t, "the upstream's parent", names[strings.Split(sentOn, "-")[2]], "weir.upstream")
}

func TestDemoTellsItsStoryAndLeavesNothing(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	cmd := command(t, dir, "demo", "--admin-listen", "127.0.0.1:0")
	cmd.Env = append(cmd.Env, "TMPDIR="+dir)
	demo := &node{Process: testenv.Start(t, cmd), t: t}
	demo.awaitLog("The shop is back")
	link := regexp.MustCompile(`http://(\S+)/#token=(\S+)`).FindStringSubmatch(demo.Output())
	p := &plane{node: demo, dir: dir, address: link[1]}
	contains(t, demo.Output(), "denied for initech", " stale", " queued")
	testenv.Equal(t, "another tenant's denials", regexp.MustCompile(`denied for [^i]\w+`).FindString(demo.Output()), "")
	contains(t, p.weir(link[2], "audit"), "breaker_opened")
	contains(t, p.weir(link[2], "policy", "approve", "3"), "approved, and in shadow")
	testenv.Equal(t, "the exit code", demo.Stop(os.Interrupt), 0)
	left, err := os.ReadDir(dir)
	testenv.Equal(t, "what is left", fmt.Sprint(left, err), "[] <nil>")
}
