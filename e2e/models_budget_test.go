package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/testenv"
)

const (
	parallelCalls = 100
	longAnswer    = 16_000
	// wordyRoute makes a token cost a millionth, so that one count serves for both kinds of budget.
	wordyRoute = "{upstream: shop, llm: {prices: {models: {m: {input: 1, output: 1}}}}}"
)

// wordyModel gives the longest answers that it may, once all calls have been admitted or denied.
type wordyModel struct {
	decided        sync.WaitGroup
	tokens, capped atomic.Int64
}

func (m *wordyModel) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var call struct {
		N         int64
		Cap       int64 `json:"max_tokens"`
		OutputCap int64 `json:"max_output_tokens"`
	}
	_ = json.NewDecoder(r.Body).Decode(&call) // a faulty body has no cap
	if strings.HasSuffix(r.URL.Path, "/responses") {
		call.Cap = call.OutputCap
	}
	if call.Cap > 0 {
		m.capped.Add(1)
	}
	output := min(cmp.Or(call.Cap, longAnswer), longAnswer) * max(call.N, 1)
	m.tokens.Add(1 + output)
	m.decided.Done()
	m.decided.Wait()
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprintf(w, `{"usage":{"input_tokens":1,"output_tokens":%d}}`, output)
}

// burst makes calls with no cap to each API, all at once, and returns how many were admitted.
func (m *wordyModel) burst(t *testing.T, urls []string, tenant string) int64 {
	m.tokens.Store(0)
	m.capped.Store(0)
	m.decided.Add(parallelCalls)
	const chat = `"messages":[{"role":"user","content":"hello"}]`
	kinds := [][2]string{
		{"/v1/chat/completions", chat}, {"/v1/chat/completions", chat + `,"n":3`}, {"/v1/messages", chat},
		{"/v1/responses", `"input":"hello"`}, {"/v1/completions", `"prompt":"hello","n":2`},
	}
	var calls sync.WaitGroup
	var admitted atomic.Int64
	for n := range parallelCalls {
		calls.Go(func() {
			kind := kinds[n%len(kinds)]
			switch status := askModel(t, urls[n%len(urls)]+kind[0], tenant, `{"model":"m",`+kind[1]+"}"); status {
			case http.StatusOK:
				admitted.Add(1)
			default:
				testenv.Equal(t, "a denial", status, http.StatusTooManyRequests)
				m.decided.Done()
			}
		})
	}
	calls.Wait()
	return admitted.Load()
}

func askModel(t *testing.T, url, tenant, body string) (status int) {
	request, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, url, strings.NewReader(body))
	request.Header.Set("X-Tenant", tenant)
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		t.Error(err)
		return 0
	}
	defer response.Body.Close()
	_, _ = io.Copy(io.Discard, response.Body)
	return response.StatusCode
}

func TestCallsWithNoCapStayWithinABudget(t *testing.T) {
	const policy = `
units: {usd: {decimals: 6}}
attributes: {tenant: {header: X-Tenant}}
limits:
  - {name: minute, per: [tenant], unit: tokens, rate: 300k/min}
  - {name: tokens, match: {tenant: tokens}, unit: tokens, rate: 100k/month}
  - {name: money, match: {tenant: money}, unit: usd, rate: 0.1/day, algorithm: sliding_window}
  - {name: roomy, match: {tenant: roomy}, unit: tokens, rate: 25M/month}
  - {name: rich, match: {tenant: roomy}, unit: usd, rate: 25/month}`
	for _, store := range []string{"memory", "redis"} {
		t.Run(store, func(t *testing.T) {
			t.Parallel()
			testenv.AvoidMidnight()
			model := &wordyModel{}
			provider := httptest.NewServer(model)
			t.Cleanup(provider.Close)
			flags, nodes := gatewayFlags(t, provider.URL, wordyRoute), 1
			if store == "redis" {
				flags, nodes = append(flags, "--store", testenv.StartRedis(t).URL()), 3
			}
			p := startPlane(t, flags...)
			p.apply(policy)
			urls := []string{p.listener("gateway")}
			for len(urls) < nodes {
				urls = append(urls, p.follow(t.TempDir(), p.token(fmt.Sprint("node", len(urls)), "node"), flags...).listener("gateway"))
			}
			p.awaitCurrent(nodes)
			for _, tenant := range []string{"tokens", "money"} {
				admitted := model.burst(t, urls, tenant)
				if used := model.tokens.Load(); used > 100_000 || used < 50_000 {
					t.Errorf("%d calls used %d tokens of a budget of %s that has room for 100000", admitted, used, tenant)
				}
			}
			testenv.Equal(t, "calls that a roomy budget admits", model.burst(t, urls, "roomy"), parallelCalls)
			testenv.Equal(t, "those of them that were capped", model.capped.Load(), 0)
		})
	}
}

func TestUseAboveTheEstimateOutlivesAnOutageAndAKill(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"local", "closed"} {
		t.Run(mode, func(t *testing.T) { overrunInAnOutage(t, mode) })
	}
}

func overrunInAnOutage(t *testing.T, failureMode string) {
	t.Parallel()
	testenv.AvoidMidnight()
	server := testenv.StartRedis(t)
	provider, arrived, answer := startHeldModel(t)
	dir, policy := t.TempDir(), testenv.File(t, "policy.yaml", "limits: [{name: plan, unit: tokens, rate: 10k/month, on_store_failure: "+failureMode+"}]")
	flags := append(gatewayFlags(t, provider, wordyRoute), "--policy", policy, "--store", server.URL(), "--store-timeout", "5s")
	n := startNode(t, dir, flags...)
	const peek = `{"peek": true, "cost": {"tokens": 0}}`
	n.awaitExact(peek)
	var call sync.WaitGroup
	url := n.listener("gateway") + "/v1/responses"
	call.Go(func() {
		testenv.Equal(t, "the call", askModel(t, url, "t", `{"model":"m","input":"hello","max_output_tokens":50}`), http.StatusOK)
	})
	<-arrived
	server.Do(t, "SAVE")
	server.Stop(os.Kill)
	n.awaitLog("store_failing")
	close(answer)
	call.Wait()
	n.Stop(os.Kill)

	server.Restart(t)
	n = startNode(t, dir, flags...)
	testenv.Eventually(t, "the charge", func() bool { return strings.Contains(n.awaitExact(peek), `"remaining":5990`) })
}

// startHangingModel begins a stream for each call, and never ends it.
func startHangingModel(t *testing.T) (url string) {
	provider := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.Header().Set("Content-Type", "text/event-stream")
		w.(http.Flusher).Flush()
		select {
		case <-r.Context().Done():
		case <-t.Context().Done():
		}
	}))
	t.Cleanup(provider.Close)
	return provider.URL
}

// beginStream returns the header of the answer, and leaves its body open.
func beginStream(t *testing.T, n *node, fields string) http.Header {
	body := `{"model":"m","stream":true,"messages":[{"role":"user","content":"hello"}]` + fields + "}"
	request, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, n.listener("gateway")+"/v1/chat/completions", strings.NewReader(body))
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = response.Body.Close() })
	return response.Header
}

func TestAKilledNodeSettlesItsCallsWhenItIsBack(t *testing.T) {
	t.Parallel()
	testenv.AvoidMidnight()
	dir, policy := t.TempDir(), testenv.File(t, "policy.yaml", "limits: [{name: plan, unit: tokens, rate: 1M/month}]")
	flags := append(gatewayFlags(t, startHangingModel(t), wordyRoute), "--policy", policy, "--store", testenv.StartRedis(t).URL(), "--store-timeout", "5s")
	const peek = `{"peek": true, "cost": {"tokens": 0}}`
	n := startNode(t, dir, flags...)
	n.awaitExact(peek)
	beginStream(t, n, "")
	beginStream(t, n, `,"max_tokens":100`)
	contains(t, n.awaitExact(peek), fmt.Sprint(`"remaining":`, 1_000_000-8-131_072-8-100))
	const charged = 8 + 16_384 + 8 + 100
	// The second start must find nothing more to settle.
	for range 2 {
		n.Stop(os.Kill)
		n = startNode(t, dir, flags...)
		testenv.Eventually(t, "the refund", func() bool {
			return strings.Contains(n.awaitExact(peek), fmt.Sprint(`"remaining":`, 1_000_000-charged))
		})
		testenv.Eventually(t, "the usage", func() bool {
			out := string(must(command(t, dir, "usage", "--since", "2h", "--format", "csv").Output())(t))
			return strings.Contains(out, fmt.Sprintf("m,2,2,16,0,0,%d,%d,", charged-16, charged))
		})
	}
}

func TestABudgetThatAnotherNodeHoldsAsksForARetry(t *testing.T) {
	t.Parallel()
	testenv.AvoidMidnight()
	policy := testenv.File(t, "policy.yaml", "limits: [{name: plan, unit: tokens, rate: 10k/month}]")
	flags := append(gatewayFlags(t, startHangingModel(t), wordyRoute), "--policy", policy, "--store", testenv.StartRedis(t).URL(), "--store-timeout", "5s")
	holder, other := startNode(t, t.TempDir(), flags...), startNode(t, t.TempDir(), flags...)
	holder.awaitExact(`{"peek": true, "cost": {"tokens": 0}}`)
	other.awaitExact(`{"peek": true, "cost": {"tokens": 0}}`)
	const large = `,"max_tokens":8000`
	t.Run("while the call is in progress", func(t *testing.T) {
		beginStream(t, holder, large)
		testenv.Equal(t, "X-Should-Retry", beginStream(t, other, large).Get("X-Should-Retry"), "true")
	})
	testenv.Eventually(t, "the abandoned call to count as spent", func() bool { return beginStream(t, other, large).Get("X-Should-Retry") == "false" })
}

// startHeldModel answers a call with 10 tokens of output once it is told to.
func startHeldModel(t *testing.T) (url string, arrived, answer chan struct{}) {
	arrived, answer = make(chan struct{}), make(chan struct{})
	provider := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		close(arrived)
		select {
		case <-answer:
		case <-t.Context().Done():
		}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, `{"usage":{"input_tokens":4000,"output_tokens":10}}`)
	}))
	t.Cleanup(provider.Close)
	return provider.URL, arrived, answer
}

func TestARefundOutlivesAKillAndALossOfData(t *testing.T) {
	t.Parallel()
	for _, store := range []string{"memory", "redis"} {
		t.Run(store, func(t *testing.T) {
			t.Parallel()
			testenv.AvoidMidnight()
			provider, arrived, answer := startHeldModel(t)
			dir, policy := t.TempDir(), testenv.File(t, "policy.yaml", "limits: [{name: plan, unit: tokens, rate: 1M/month}]")
			flags := append(gatewayFlags(t, provider, wordyRoute), "--policy", policy)
			server := testenv.StartRedis(t)
			if store == "redis" {
				flags = append(flags, "--store", server.URL(), "--store-timeout", "5s")
			}
			n := startNode(t, dir, flags...)
			const peek = `{"peek": true, "cost": {"tokens": 0}}`
			n.awaitExact(peek)
			var call sync.WaitGroup
			url := n.listener("gateway") + "/v1/responses"
			call.Go(func() {
				testenv.Equal(t, "the call", askModel(t, url, "t", `{"model":"m","input":"hello"}`), http.StatusOK)
			})
			<-arrived
			time.Sleep(2500 * time.Millisecond) // The reservation is saved meanwhile.
			if store == "redis" {
				server.Do(t, "FLUSHALL")
				n.awaitLog("store_lost_data")
				n.awaitExact(peek)
			}
			close(answer)
			call.Wait()
			n.Stop(os.Kill)
			n = startNode(t, dir, flags...)
			testenv.Eventually(t, "the refund", func() bool { return strings.Contains(n.awaitExact(peek), `"remaining":995990`) })
		})
	}
}

func TestAKilledNodesClaimEnds(t *testing.T) {
	t.Parallel()
	testenv.AvoidMidnight()
	dir, policy := t.TempDir(), testenv.File(t, "policy.yaml", "limits: [{name: plan, unit: tokens, rate: 10k/month}]")
	flags := append(gatewayFlags(t, startHangingModel(t), wordyRoute), "--policy", policy, "--store", testenv.StartRedis(t).URL(), "--store-timeout", "5s")
	n := startNode(t, dir, flags...)
	n.awaitExact(`{"peek": true, "cost": {"tokens": 0}}`)
	beginStream(t, n, `,"max_tokens":8000`)
	n.Stop(os.Kill)
	n = startNode(t, dir, flags...)
	testenv.Eventually(t, "the budget to count as spent", func() bool { return beginStream(t, n, `,"max_tokens":8000`).Get("X-Should-Retry") == "false" })
}
