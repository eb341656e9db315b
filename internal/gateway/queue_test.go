package gateway

import (
	"crypto/ed25519"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/gateway/queueing"
	"github.com/weirhq/weir/internal/queue/jobs"
	"github.com/weirhq/weir/internal/testenv"
)

func queuedRoute(settings string) string {
	return `{name: q, upstream: shop, queue: {rate: 1000/s, ` + settings + `}}`
}

func (r *rig) post(target, body string, headers ...string) page {
	return r.do(r.request("POST "+target, strings.NewReader(body), headers...))
}

// enqueue gives the Location.
func (r *rig) enqueue(target, body string, headers ...string) string {
	got := r.post(target, body, headers...)
	r.Helper()
	if got.status != http.StatusAccepted || got.Get(pipeline.SourceHeader) != "queue" {
		r.Fatalf("got %v", got)
	}
	return got.Get("Location")
}

func (r *rig) job(location string) (job queueing.JobPage) {
	got := r.send("GET " + location)
	r.Helper()
	if got.status != http.StatusOK || json.Unmarshal([]byte(got.body), &job) != nil || got.Get("Cache-Control") != "no-store" {
		r.Fatalf("got %v", got)
	}
	return job
}

func (r *rig) awaitJob(location string, state jobs.State) (job queueing.JobPage) {
	r.Helper()
	testenv.Eventually(r, "a job to be "+string(state), func() bool { job = r.job(location); return job.State == state })
	return job
}

func (r *rig) pause(paused bool) {
	_, err := r.PauseQueue(r.Context(), "q", paused, "", "")
	r.check(err)
}

func TestAQueuedRequestKeepsOnlyWhatIsListed(t *testing.T) {
	r := newRig(t, "", `{name: q, upstream: shop, require: [key, team_id], queue: {rate: 9/s, headers: [x-request-id, X-Forwarded-For]}}`,
		"trusted_proxies: [127.0.0.1]\nattributes: {key: {query: api_key, secret: true}, team_id: {header: X-Team, from: proxy}}")
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		body, _ := io.ReadAll(request.Body)
		accepted, err := time.Parse(time.RFC3339, request.Header.Get("Weir-Accepted-At"))
		if key := request.Header.Get(queueing.KeyHeader); len(key) != 26 || err != nil || time.Since(accepted).Abs() > time.Hour {
			t.Error(request.Header)
		}
		request.Header.Del(queueing.KeyHeader)
		request.Header.Del("Weir-Accepted-At")
		w.Header().Set("Set-Cookie", "id=hunter2")
		w.Header().Set("Location", "/orders/1")
		w.WriteHeader(http.StatusCreated)
		fmt.Fprint(w, request.Method, " ", request.RequestURI, " ", string(body), " ", request.Header)
	})
	location := r.enqueue("/a%2Fb?x=1&api%5Fkey=hunter2&y=%20", "an order", "Content-Type", "text/x", "Authorization", "hunter2", "Cookie", "id=hunter2",
		"X-Request-Id", "7", "X-Team", "é 100%", "Weir-Attribute-User", "root", queueing.KeyHeader, "hunter2")
	answer := r.awaitJob(location, jobs.Done).Response
	r.expect("the upstream's answer", fmt.Sprint(answer.Status, " ", answer.Headers), "201 map[Content-Type:text/plain; charset=utf-8 Location:/orders/1]")
	r.expect("what it got", *answer.Body, "POST /a%2Fb?x=1&y=%20 an order map[Content-Length:[8] Content-Type:[text/x] User-Agent:[weir] "+
		"Weir-Attempt:[1] Weir-Attribute-Team-Id:[%C3%A9%20100%25] X-Forwarded-For:[127.0.0.1] X-Request-Id:[7]]")
	var stored []byte
	r.check(filepath.WalkDir(r.dir, func(path string, _ fs.DirEntry, err error) error {
		content, _ := os.ReadFile(path)
		stored = append(stored, content...)
		return err
	}))
	r.expect("the order and any secret on disk", fmt.Sprint(strings.Contains(string(stored), "an order"), strings.Contains(string(stored), "hunter2")), "true false")
}

func TestAKeyOutlastsAJWTThatNamesItsUser(t *testing.T) {
	public, private, _ := ed25519.GenerateKey(nil)
	der, _ := x509.MarshalPKIXPublicKey(public)
	r := newRig(t, "", queuedRoute(""), "jwt: {key: key.pem}\nattributes: {user: {jwt: uid}}", "key.pem", string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der})))
	send := func(user string, life time.Duration) string {
		text, _ := jwt.NewWithClaims(jwt.SigningMethodEdDSA, jwt.MapClaims{"uid": user, "exp": time.Now().Add(life).Unix()}).SignedString(private)
		return r.enqueue("/", "a", "Authorization", "Bearer "+text, queueing.KeyHeader, "k")
	}
	first := send("alice", time.Hour)
	r.expect("who gets the first job", fmt.Sprint(send("alice", 2*time.Hour) == first, send("bob", time.Hour) == first), "true false")
}

func TestAKeyIsItsCallersOwn(t *testing.T) {
	public, private, _ := ed25519.GenerateKey(nil)
	der, _ := x509.MarshalPKIXPublicKey(public)
	r := newRig(t, "", queuedRoute("headers: [X-Account, X-Request-Id, X-Forwarded-Access-Token, X-Forwarded-User, X-Due-Date]"), `trusted_proxies: [127.0.0.1]
jwt: {key: key.pem}
attributes: {user: {header: X-User}, tenant: {header: X-Tenant}, lang: {header: X-Lang}, plan: {jwt: plan}}`, "key.pem", string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der})))
	bearer := func(subject string, life time.Duration) []string {
		text, _ := jwt.NewWithClaims(jwt.SigningMethodEdDSA, jwt.MapClaims{"sub": subject, "plan": "pro", "exp": time.Now().Add(life).Unix()}).SignedString(private)
		return []string{"Authorization", "Bearer " + text}
	}
	for _, subject := range []string{"alice", "bob"} {
		first := r.post("/", "a", append(bearer(subject, time.Hour), queueing.KeyHeader, "k")...)
		r.expect("another subject's job", first.Get("Idempotent-Replayed"), "")
		r.expect("with a renewed token", r.enqueue("/", "a", append(bearer(subject, 2*time.Hour), queueing.KeyHeader, "k")...), first.Get("Location"))
		r.awaitJob(first.Get("Location"), jobs.Done)
	}
	r.shop.calls.Store(0)
	seen := map[string]bool{}
	// Each caller, and what changes before its retry.
	for _, c := range [][2][]string{
		{{"X-User", "alice"}, {"Cookie", "seen=2", "X-Forwarded-For", "192.0.2.9"}}, {{"X-User", "bob"}},
		{{"Authorization", "a"}, {"Cookie", "seen=2"}}, {{"Authorization", "b"}}, {{"X-Api-Key", "a"}}, {{"X-User", "bob", "Authorization", "a"}},
		{{"Cookie", "id=a", "X-Lang", "en"}, {"X-Forwarded-For", "192.0.2.9"}}, {{"Cookie", "id=b", "X-Lang", "en"}},
		{{"X-Tenant", "t"}, {"X-Forwarded-For", "192.0.2.9"}}, {{"X-Tenant", "t", "Cookie", "id=a"}}, {{"X-Tenant", "t", "Cookie", "id=b"}},
		{{"X-Forwarded-Access-Token", "a"}}, {{"X-Forwarded-Access-Token", "b"}},
		{bearer("", time.Hour)}, {bearer("", 2*time.Hour)},
		{{"X-Forwarded-For", "192.0.2.1"}, {"X-Request-Id", "2"}}, {{"X-Forwarded-For", "192.0.2.2"}},
	} {
		location := r.enqueue("/", "a", append(c[0], queueing.KeyHeader, "k")...)
		r.expect(fmt.Sprint(c[0], " has another's job"), seen[location], false)
		seen[location] = true
		r.awaitJob(location, jobs.Done)
		again := r.post("/", "a", append(append(c[0], c[1]...), queueing.KeyHeader, `"k"`)...)
		r.expect(fmt.Sprint(c, " again"), fmt.Sprint(again.status, again.Get("Location"), again.Get("Idempotent-Replayed"), strings.Contains(again.body, "shop")), fmt.Sprint(202, location, "true", true))
	}
	r.expect("calls", r.shop.calls.Load(), len(seen))
	for _, other := range [][2]string{{"/", "b"}, {"/other", "a"}, {"/?x", "a"}} {
		r.expect(fmt.Sprint(other), r.post(other[0], other[1], "X-User", "bob", queueing.KeyHeader, "k"), "422 error")
	}
	for _, name := range []string{"X-Account", "X-Forwarded-User", "X-Due-Date"} {
		r.expect("another "+name, r.post("/", "a", "X-User", "bob", queueing.KeyHeader, "k", name, "b"), "422 error")
	}
	for _, keys := range [][]string{{queueing.KeyHeader, ""}, {queueing.KeyHeader, strings.Repeat("k", 256)}, {queueing.KeyHeader, "a", queueing.KeyHeader, "b"}} {
		r.expect("a faulty key", r.post("/", "a", keys...), "400 error")
	}
}

func TestAKeyOutlastsItsAnswer(t *testing.T) {
	r := newRig(t, "", queuedRoute("keep: 1s"), "")
	r.await("404 error", "GET "+r.enqueue("/", "a", queueing.KeyHeader, "k"))
	r.expect("a repeat", fmt.Sprint(r.post("/", "a", queueing.KeyHeader, "k"), " ", r.shop.calls.Load()), "410 error 1")
}

func TestNothingThatIsRefusedIsQueuedOrPassedOff(t *testing.T) {
	r := newRig(t, "", `{name: q, match: {method: [GET, POST]}, upstream: shop, on_limit: fallback, fallback: {static: {status: 202}}, queue: {rate: 9/s, max_depth: 2, max_body: 4}}`,
		"attributes: {user: {header: X-User}}\nlimits: [{name: none, match: {user: blocked}, rate: 1/h}]")
	r.pause(true)
	r.expect("a large body", r.post("/", "12345"), "413 error")
	r.expect("one of no stated length", r.do(r.request("POST /", io.MultiReader(strings.NewReader("12345")))), "413 error")
	location := r.enqueue("/", "1234", "X-User", "blocked")
	r.expect("over a limit", r.post("/", "", "X-User", "blocked"), "429")
	r.expect("reading a job meets no limit", r.send("GET "+location, "X-User", "blocked").status, 200)
	testenv.Eventually(t, "room for a second", func() bool { return r.post("/", "").status == http.StatusAccepted })
	full := r.post("/", "")
	r.expect("a full queue", fmt.Sprint(full, " ", full.Get("Retry-After") != ""), "503 error queue_full true")
	r.awaitEvent("queue_refusing")
	r.want("200 origin shop1", "GET /")
	r.want("405 error", "DELETE "+location)
	r.want("404 error", "GET "+location[:len(location)-8]+"aaaaaaaa")
	r.want("404 error", "GET "+strings.Replace(location, "/q/", "/p/", 1))
	r.expect("the depth", r.QueueStatuses(t.Context())[0].Depth, 2)
}

func TestWhichAnswersEndAJob(t *testing.T) {
	r := newRig(t, "timeout: 2s", queuedRoute("attempts: 2, backoff: 1ms, max_answer: 4"), "")
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		var status int
		_, _ = fmt.Sscanf(request.URL.Path, "/%d", &status)
		switch request.URL.Path {
		case "/hang":
			hang(w, request)
		case "/binary":
			fmt.Fprint(w, "\xff")
		case "/large":
			fmt.Fprint(w, "12345")
		case "/cut":
			_ = http.NewResponseController(w).Flush()
			hang(w, request)
		default:
			w.WriteHeader(status)
		}
	})
	wants := map[string]string{
		"/204": `done 1 "status":204`, "/400": `done 1 "status":400`, "/409": `done 1 "status":409`, "/422": `done 1 "status":422`,
		"/302": `dead 2 "status":302`, "/308": `dead 2 "status":308`, "/401": `dead 2 "status":401`, "/403": `dead 2 "status":403`,
		"/404": `dead 2 "status":404`, "/405": `dead 2 "status":405`, "/407": `dead 2 "status":407`, "/413": `dead 2 "status":413`,
		"/421": `dead 2 "status":421`, "/499": `dead 2 "status":499`, "/501": `dead 2 "status":501`,
		"/408": `dead 2 "status":408`, "/429": `dead 2 "status":429`, "/500": `dead 2 "status":500`, "/hang": `dead 2 "reason":"failed"`,
		"/binary": `done 1 "body_base64":"/w=="`, "/large": `done 1 "body_omitted":"too_large"`, "/cut": `done 1 "body_omitted":"cut_short"`,
	}
	locations := map[string]string{}
	for path := range wants {
		locations[path] = r.enqueue(path, "")
	}
	for path, want := range wants {
		parts := strings.Fields(want)
		job := r.awaitJob(locations[path], jobs.State(parts[0]))
		if text, _ := json.Marshal(job); fmt.Sprint(job.Attempts) != parts[1] || !strings.Contains(string(text), parts[2]) {
			t.Errorf("%s: got %s, want %s", path, text, want)
		}
	}
	r.check(r.Load(r.parse("", `{upstream: shop}`)))
	testenv.Eventually(t, "every death to be counted", func() bool {
		r.heardMu.Lock()
		defer r.heardMu.Unlock()
		total := 0
		for _, line := range r.heard {
			var count int
			_, _ = fmt.Sscanf(line, "jobs_dead[route=q jobs=%d", &count)
			total += count
		}
		return total == 15
	})
}

func TestAnOpenBreakerCostsJobsNoAttempts(t *testing.T) {
	r := newRig(t, "breaker: {error_count: 1, open_for: 1h}", queuedRoute("attempts: 1, concurrency: 1"), "")
	r.shop.answer(500)
	r.awaitJob(r.enqueue("/", ""), jobs.Dead)
	locations := []string{r.enqueue("/", ""), r.enqueue("/", ""), r.enqueue("/", "")}
	for _, c := range []struct {
		state string
		next  []fleet.Force
	}{
		{"breaker_open", []fleet.Force{{Route: "q", State: fleet.Degraded}, {Upstream: "shop", State: fleet.Closed}}},
		{"forced", []fleet.Force{{Upstream: "shop", State: fleet.Closed}}},
	} {
		time.Sleep(500 * time.Millisecond)
		r.expect("meanwhile", fmt.Sprint(r.QueueStatuses(t.Context())[0].State, " ", r.shop.calls.Load()), c.state+" 1")
		r.shop.answer(200)
		for i := range c.next {
			c.next[i].Expires = time.Now().Add(time.Hour)
		}
		r.SetForces(c.next)
	}
	for _, location := range locations {
		r.expect("attempts", r.awaitJob(location, jobs.Done).Attempts, 1)
	}
}

func TestADeliveredWriteDeletesFromTheCache(t *testing.T) {
	r := newRig(t, "", `{name: q, upstream: shop, cache: {ttl: 1h}, queue: {concurrency: 1}}`, "")
	r.pause(true)
	r.want("200 origin shop1", "GET /a")
	location := r.enqueue("/a", "")
	r.want("200 cache shop1", "GET /a")
	r.pause(false)
	r.awaitJob(location, jobs.Done)
	r.want("200 origin shop3", "GET /a")
}

func TestJobsOutlastReloads(t *testing.T) {
	r := newRig(t, "", `{name: q, upstream: shop, queue: {rate: 10/s}}`, "")
	r.pause(true)
	var locations []string
	for range 50 {
		locations = append(locations, r.enqueue("/", ""))
	}
	r.check(r.Load(r.parse("", `{name: p, upstream: shop, queue: {rate: 9/s}}`)))
	r.awaitEvent("jobs=50")
	r.expect("under its old name", r.job(locations[0]).State, jobs.Queued)
	r.check(r.Load(r.parse("", `{name: q, upstream: shop, queue: {rate: 1/h, keep: 2h}}`)))
	r.pause(false)
	r.expect("the first", *r.awaitJob(locations[0], jobs.Done).Response.Body, "shop1")
	r.check(r.Load(r.parse("", `{name: q, upstream: backup, queue: {rate: 1000/s}}`)))
	for _, location := range locations {
		r.awaitJob(location, jobs.Done)
	}
	r.expect("calls, and most to the new upstream", fmt.Sprint(r.shop.calls.Load()+r.backup.calls.Load(), r.backup.calls.Load() > 25), "50 true")
}
