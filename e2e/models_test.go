package e2e

import (
	"cmp"
	"encoding/csv"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/weirllm"
)

const modelCallers = 32

// modelFleet is two gateways on one Redis, with a budget of tokens.
type modelFleet struct {
	*plane
	gateways []*node
	urls     []string
	provider *testenv.Provider
	budget   int64
}

func startModelFleet(t *testing.T, budget int64) *modelFleet {
	testenv.AvoidMidnight()
	f := &modelFleet{provider: testenv.StartProvider(t), budget: budget}
	flags := append(gatewayFlags(t, f.provider.URL, "{upstream: shop, llm: {prices: {models: {m: {input: 1, output: 4}}}}}"), "--store", testenv.StartRedis(t).URL(), "--log-level", "debug")
	f.plane = startPlane(t, flags...)
	f.apply(fmt.Sprintf("attributes: {tenant: {header: X-Tenant}}\nlimits: [{name: budget, unit: tokens, rate: %d/365day, algorithm: fixed_window}]", budget))
	f.gateways = []*node{f.node, f.follow(t.TempDir(), f.token("nodes", "node"), flags...)}
	f.awaitCurrent(2)
	for _, n := range f.gateways {
		f.urls = append(f.urls, n.listener("gateway"))
	}
	return f
}

// ask has the provider report those counts.
func (f *modelFleet) ask(n int, tenant, path, body string, in, out int64) int {
	request, _ := http.NewRequestWithContext(f.t.Context(), http.MethodPost, f.urls[n%2]+path, strings.NewReader(body))
	request.Header = http.Header{"X-Usage": {fmt.Sprint(in, out)}, "X-Tenant": {tenant}}
	response, err := f.gateways[n%2].client.Do(request)
	if err != nil {
		f.t.Error(err)
		return 0
	}
	defer response.Body.Close()
	_, err = io.Copy(io.Discard, response.Body)
	testenv.Equal(f.t, "reading the answer", err, nil)
	return response.StatusCode
}

func (f *modelFleet) charged() int64 {
	return f.budget - int64(f.check(`{"peek": true, "cost": {"tokens": 0}}`).Remaining.Float())
}

func (f *modelFleet) reported() (tokens int64) {
	var report control.UsageReport
	f.call(http.MethodGet, "/v1/usage?since=2020-01-01T00:00:00Z", "", &report)
	for _, row := range report.Rows {
		tokens += row.Tokens
	}
	return tokens
}

// eachOfTheTrace calls with the first so many rows, concurrently.
func eachOfTheTrace(t *testing.T, rows int, call func(n int, in, out int64)) {
	content, _ := os.ReadFile(testenv.Data(t, "llm-trace.csv"))
	records, err := csv.NewReader(strings.NewReader(string(content))).ReadAll()
	if err != nil || len(records) <= rows {
		t.Fatal(len(records), err)
	}
	var next atomic.Int64
	var callers sync.WaitGroup
	for range modelCallers {
		callers.Go(func() {
			for n := int(next.Add(1)); n <= rows && !t.Failed(); n = int(next.Add(1)) {
				in, _ := strconv.ParseInt(records[n][1], 10, 64)
				out, _ := strconv.ParseInt(records[n][2], 10, 64)
				call(n, in, out)
			}
		})
	}
	callers.Wait()
}

func modelCall(n int, prompt string, mostOutput int64) (path, body string) {
	path, rest := "/v1/responses", fmt.Sprintf(`"max_output_tokens":%d,"input":%q`, mostOutput, prompt)
	if n%3 > 0 {
		path, rest = []string{"/v1/messages", "/v1/chat/completions"}[n%3-1], fmt.Sprintf(`"max_tokens":%d,"messages":[{"role":"user","content":%q}]`, mostOutput, prompt)
	}
	return path, fmt.Sprintf(`{"model":"m","stream":%t,%s}`, n%4 < 2, rest)
}

// The estimate is near the trace's mean, so that many calls are refunded and many are charged more.
func TestARealTraceSettlesToTheToken(t *testing.T) {
	t.Parallel()
	const total = 18305870
	f := startModelFleet(t, 100_000_000)
	eachOfTheTrace(t, 8819, func(n int, in, out int64) {
		path, body := modelCall(n, "a private prompt", 2000)
		testenv.Equal(t, "a call", f.ask(n, fmt.Sprint("t", n%5), path, body, in, out), http.StatusOK)
	})
	testenv.Equal(t, "the provider's total", f.provider.Tokens.Load(), total)
	testenv.Equal(t, "the settled total", f.charged(), total)
	f.gateways[1].Stop(syscall.SIGTERM)
	testenv.Eventually(t, "the usage to add up", func() bool { return f.reported() == total })
	for _, n := range f.gateways {
		testenv.Equal(t, "whether a prompt was logged", strings.Contains(n.Output(), "private"), false)
	}
}

// Each prompt is estimated 2% short. Only calls in progress can be wrong, so only their errors add up.
func TestABudgetIsPassedOnlyByThePromptsError(t *testing.T) {
	t.Parallel()
	const budget = 500_000
	f, estimator := startModelFleet(t, budget), weirllm.NewEstimator()
	var mu sync.Mutex
	var shortfalls []int64
	var denied int
	eachOfTheTrace(t, 600, func(n int, in, out int64) {
		path, body := modelCall(n, strings.Repeat(" a", int(in*98/100)), out)
		estimate, err := estimator.Estimate(path, []byte(body), 0)
		testenv.Equal(t, "estimating", err, nil)
		status := f.ask(n, "t", path, body, in, out)
		mu.Lock()
		defer mu.Unlock()
		if status == http.StatusOK {
			shortfalls = append(shortfalls, max(in-estimate.Input, 0))
		} else {
			denied++
			testenv.Equal(t, "a denial", status, http.StatusTooManyRequests)
		}
	})
	slices.SortFunc(shortfalls, func(a, b int64) int { return cmp.Compare(b, a) })
	used, bound := f.provider.Tokens.Load(), int64(0)
	for _, shortfall := range shortfalls[:modelCallers] {
		bound += shortfall
	}
	t.Logf("%d of %d tokens were used, with %d calls denied; the error allows %d more", used, budget, denied, bound)
	if used > budget+bound || used < budget*99/100 {
		t.Fail()
	}
}

func TestUsageIsShownAndExportedAsText(t *testing.T) {
	t.Parallel()
	f := startModelFleet(t, 100_000)
	path, body := modelCall(2, "hello", 10)
	for _, tenant := range []string{`=1+"2",3`, "acme", "acme"} {
		testenv.Equal(t, "a call", f.ask(0, tenant, path, body, 1000, 100), http.StatusOK)
	}
	viewer := f.token("finance", "viewer")
	testenv.Equal(t, "the export", f.weir(viewer, "usage", "--format", "csv"), `tenant,model,calls,estimated_calls,input_tokens,cached_input_tokens,cache_write_tokens,output_tokens,tokens,cost,unit
"'=1+""2"",3",m,1,0,1000,0,0,100,1100,0.0014,usd
acme,m,2,0,2000,0,0,200,2200,0.0028,usd`)
	testenv.Equal(t, "the table", strings.Join(strings.Fields(f.weir(viewer, "usage", "--tenant", "acme", "--by", "upstream", "--since", "1d")), " "),
		"UPSTREAM CALLS ESTIMATED INPUT CACHED OUTPUT COST shop 2 0 2000 0 200 0.0028 usd")
}

func TestANewPolicyIsHeldToTheGatewaysRoutes(t *testing.T) {
	t.Parallel()
	p := startPlane(t, gatewayFlags(t, testenv.StartProvider(t).URL, "{upstream: shop, llm: true}")...)
	p.apply("limits: [{name: budget, unit: token, rate: 10/day}]")
	p.awaitLog("no call has a cost in token")
}
