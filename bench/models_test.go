package bench

import (
	"bufio"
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
	tokenPolicy = "units: {usd: {decimals: 6}}\nattributes: {tenant: {header: X-Tenant}}\n" +
		"limits: [{name: tokens, per: tenant, unit: tokens, rate: 1000G/day}, {name: spend, per: tenant, unit: usd, rate: 1M/month}]"
	modelRoute = `{upstreams: {u: {url: %q}}, routes: [{upstream: u, llm: {prices: {models: {m: {input: 1, output: 4, long_context: same}}}}}]}`
	tokenEvent = `data: {"id":"1","object":"chat.completion.chunk","model":"m","choices":[{"index":0,"delta":{"content":" word"},"finish_reason":null}]}` + "\n\n"
	lastEvents = `data: {"choices":[],"usage":{"prompt_tokens":1000,"completion_tokens":1}}` + "\n\ndata: [DONE]\n\n"
	chinese    = "限流器在多个节点之间回答一个问题：这个请求能否通过？即使存储发生故障，它也必须又快又准确。调用模型之前先预留估算的用量，结束之后再按实际用量结算。"
)

// startModel sends a token, and then another for as long as more says so.
func startModel(b *testing.B, more func(*http.Request) bool) (url string) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.Header().Set("Content-Type", "text/event-stream")
		for goesOn := true; goesOn; goesOn = more(r) {
			_, _ = io.WriteString(w, tokenEvent)
			w.(http.Flusher).Flush()
		}
		_, _ = io.WriteString(w, lastEvents)
	}))
	b.Cleanup(server.Close)
	return server.URL
}

// briefly keeps the stream's end, and so its settlement, out of the time of its first token.
func briefly(*http.Request) bool {
	time.Sleep(time.Millisecond)
	return false
}

func sample(b *testing.B, path string) string {
	content, err := os.ReadFile(path)
	if err != nil {
		b.Fatal(err)
	}
	return string(content)
}

// chatBody has that text, repeated or cut to about that size in JSON.
func chatBody(text string, size int) string {
	quoted, _ := json.Marshal(text)
	size = size * len(text) / len(quoted)
	quoted, _ = json.Marshal(strings.ToValidUTF8(strings.Repeat(text, size/len(text)+1)[:size], ""))
	return `{"model":"m","stream":true,"messages":[{"role":"user","content":` + string(quoted) + `}]}`
}

// firstToken gives its time in ms. It reads the whole stream, and tells of each token.
func firstToken(b *testing.B, url, body string, heard func()) (ms float64) {
	request, _ := http.NewRequestWithContext(b.Context(), http.MethodPost, url+"/v1/chat/completions", strings.NewReader(body))
	request.Header.Set("X-Tenant", "acme")
	start := time.Now()
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		b.Error(err)
		return 0
	}
	defer response.Body.Close()
	for lines := bufio.NewScanner(response.Body); lines.Scan(); {
		if strings.Contains(lines.Text(), " word") {
			heard()
			if ms == 0 {
				ms = time.Since(start).Seconds() * 1000
			}
		}
	}
	if response.StatusCode != http.StatusOK || ms == 0 {
		b.Error("no token came, with ", response.Status)
	}
	return ms
}

// addedTimes calls the provider and then each gateway, so many times, and gives what each added.
func addedTimes(b *testing.B, body string, calls int, provider string, gateways ...string) [][]float64 {
	added := make([][]float64, len(gateways))
	for call := 0; call < calls && !b.Failed(); call++ {
		direct := firstToken(b, provider, body, func() {})
		for i, address := range gateways {
			added[i] = append(added[i], firstToken(b, "http://"+address, body, func() {})-direct)
		}
	}
	b.ReportMetric(0, "ns/op")
	return added
}

func BenchmarkFirstToken(b *testing.B) {
	program, provider := buildWeir(b), startModel(b, briefly)
	_, inMemory := startGateway(b, program, tokenPolicy, fmt.Sprintf(modelRoute, provider))
	_, onRedis := startGateway(b, program, tokenPolicy, fmt.Sprintf(modelRoute, provider), "--store", testenv.StartRedis(b).URL())
	_, plain := startGateway(b, program, "baseline: none", fmt.Sprintf(`{upstreams: {u: {url: %q}}, routes: [{upstream: u}]}`, provider))
	names := []string{"memory", "redis", "unmetered"}
	for name, text := range map[string]string{"prose": sample(b, "../docs/operations/failures.md"), "code": sample(b, "../limiter.go"), "chinese": chinese} {
		b.Run(name, func(b *testing.B) {
			for i, added := range addedTimes(b, chatBody(text, 4096), 1000, provider, inMemory, onRedis, plain) {
				var times []time.Duration
				for _, ms := range added {
					times = append(times, time.Duration(ms*1e6))
				}
				b.ReportMetric(median(added), names[i]+"-added-ms")
				b.ReportMetric(percentile(times, 99), names[i]+"-p99-ms")
			}
		})
	}
}

// BenchmarkPromptSize has one endless word too, which is the worst case of a tokenizer's merging.
func BenchmarkPromptSize(b *testing.B) {
	provider := startModel(b, briefly)
	_, address := startGateway(b, buildWeir(b), tokenPolicy, fmt.Sprintf(modelRoute, provider))
	for name, text := range map[string]string{"prose": sample(b, "../docs/operations/failures.md"), "chinese": strings.Repeat(chinese, 20), "one-word": strings.Repeat("abcdefghij", 400)} {
		b.Run(name, func(b *testing.B) {
			for _, kib := range []int{64, 512, 4096, 32_700} {
				b.ReportMetric(median(addedTimes(b, chatBody(text, kib<<10), 7, provider, address)[0]), fmt.Sprintf("ms-at-%05dKiB", kib))
			}
		})
	}
}

// BenchmarkOpenStreams reads the gateway's memory while 1,000 streams, each with a prompt of 64 KiB, get 10 tokens a second.
func BenchmarkOpenStreams(b *testing.B) {
	const streams = 1000
	var tokens atomic.Int64
	var isOver atomic.Bool
	provider := startModel(b, func(*http.Request) bool {
		time.Sleep(100 * time.Millisecond)
		return !isOver.Load()
	})
	node, address := startGateway(b, buildWeir(b), tokenPolicy, fmt.Sprintf(modelRoute, provider))
	b.ReportMetric(residentMiB(b, node.Pid()), "MiB-at-0000k")
	var callers sync.WaitGroup
	body := chatBody(sample(b, "../docs/operations/failures.md"), 64<<10)
	for range streams {
		callers.Go(func() { firstToken(b, "http://"+address, body, func() { tokens.Add(1) }) })
		time.Sleep(2 * time.Millisecond)
	}
	for _, count := range []int64{50_000, 250_000, 500_000, 1_000_000, 1_500_000} {
		for tokens.Load() < count && !b.Failed() {
			time.Sleep(100 * time.Millisecond)
		}
		b.ReportMetric(residentMiB(b, node.Pid()), fmt.Sprintf("MiB-at-%04dk", count/1000))
	}
	isOver.Store(true)
	callers.Wait()
	b.ReportMetric(0, "ns/op")
}
