package gateway

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
)

func TestABodyThatALimitNeedsMustBeReadable(t *testing.T) {
	r := newRig(t, "", "{name: all, upstream: shop}", "attributes: {user: {json: username}}\nlimits: [{name: logins, match: {path: /login}, per: user, rate: 1/h}]")
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		size, _ := io.Copy(io.Discard, request.Body)
		fmt.Fprint(w, size)
	})
	const login = `{"username": "ann"}`
	padded := login + strings.Repeat(" ", 64<<10)
	chunked := func(body string) io.Reader { return io.MultiReader(strings.NewReader(body)) }
	post := func(path string, body io.Reader, headers ...string) page {
		return r.do(r.request("POST "+path, body, headers...))
	}
	r.expect("padded", post("/login", strings.NewReader(padded)).status, 413)
	r.expect("padded, in chunks", post("/login", chunked(padded)).status, 413)
	r.expect("in chunks of an odd type", post("/login", chunked(login), "Content-Type", "application/x-odd").status, 415)
	r.expect("encoded", post("/login", strings.NewReader(login), "Content-Encoding", "br").status, 415)
	r.expect("calls to the upstream", r.shop.calls.Load(), 0)
	r.expect("the first try", post("/login", chunked(login)).status, 200)
	r.expect("the second", post("/login", strings.NewReader(login)).status, 429)
	r.expect("an upload elsewhere", post("/upload", chunked(padded)).body, len(padded))
}

func TestALargePromptIsCountedByItsOwnField(t *testing.T) {
	r := newModelRig(t, "", "llm: {}", "attributes: {user: {json: user}}\n"+limits("{name: calls, per: user, rate: 1/h}"))
	large := func(user string) string { return body("large", `"user":`+user) + strings.Repeat(" ", 64<<10) }
	r.expect("ann", r.call(chat, large(`"ann"`)).status, 200)
	r.expect("bob", r.call(chat, large(`"bob"`)).status, 200)
	r.expect("ann again", r.call(chat, body("large", `"user":"ann"`)).status, 429)
	r.expect("a list", r.call(chat, large(`["ann"]`)).status, 415)
}

func TestAModelRouteSendsNoUnknownUnit(t *testing.T) {
	r := newModelRig(t, "", "llm: {"+priced+"}", limits("{name: other, unit: Output-Token, rate: 1/h}", budget))
	r.expect("the call", r.call(chat, body("large")).status, 200)
	r.expect("unknown units", r.Policy.Engine.Status().UnknownUnits, "[]")
}

func TestTheDefaultOutputFitsALeakyBucket(t *testing.T) {
	r := newModelRig(t, "", "llm: {}", limits("{name: pace, unit: tokens, rate: 100/s, algorithm: leaky_bucket}"))
	r.expect("a call with no cap", r.call(chat, body("large")).status, 200)
}
