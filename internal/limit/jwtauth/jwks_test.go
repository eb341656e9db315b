package jwtauth

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/testenv"
)

// unusableKeys share the id of a usable key, which they must not hide.
const unusableKeys = `
	{"kty": "EC", "crv": "secp256k1", "kid": "1", "x": "eb5mfvncu6xVoGKVzocLBwKb_NstzijZWfKBWxb4F5g", "y": "SDradyajxGVdpPv8DhEIqP0XtEimhVQZnEfQj_sQ1Lg"},
	{"kty": "OKP", "crv": "Ed448", "kid": "1", "x": "X9dEm1m0Yf0s54fsYWrUah2hNCSFpw4fig6nXYDpZ3jt8SR2m0bHBhvWeD3x5Q9s0foavq_oJWGA"},
	{"kty": "OKP", "crv": "X25519", "kid": "1", "x": "hSDwCYkwp1R0i33ctD73Wg2_Og0mOBr066SpjqqbTmo"},
	{"kty": "OKP", "crv": "Ed25519", "kid": "1", "use": "enc", "x": "11qYAYKxCrfVS_7TyWQHOg7hcvPapiMlrwIaaPcHURo"},
	{"kty": "AKP", "kid": "1"}, {"kty": "RSA", "kid": "1", "n": "?", "e": 3}, {"kty": "EC", "crv": "P-256", "kid": "1", "x": "AA", "y": "AA"},
	{}, 7, null`

func withUnusableKeys(jwks string) string { return strings.Replace(jwks, "[", "["+unusableKeys+",", 1) }

func TestUnusableKeysInAFileAreSkipped(t *testing.T) {
	us := newIssuer("1")
	rule := func(jwks string) string { return orgRule + "jwt: {jwks: " + testenv.File(t, "jwks.json", jwks) + "}" }
	wantOrg(t, verifier(t, rule(withUnusableKeys(us.jwks()))), "the usable key", us.sign(nil), org)
	for _, jwks := range []string{`{"keys": [` + unusableKeys + `]}`, `{"keys": []}`} {
		wantOrg(t, verifier(t, rule(jwks)), "no usable key", us.sign(nil), refused)
	}

	p, err := policy.ParseIn("", []byte("limits: []\n"+rule(`{"keys": [`+unusableKeys+`]}`)))
	if err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{`key 1 (kid "1", kty "EC", crv "secp256k1") is skipped`, "key 10 ", "no usable key"} {
		if !strings.Contains(p.Warnings.Error(), want) {
			t.Errorf("no warning has %q:\n%v", want, p.Warnings)
		}
	}
}

func TestASetAtAURLWithdrawsKeysWhateverElseItHas(t *testing.T) {
	var published atomic.Value
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, published.Load()) }))
	defer server.Close()
	keys := &remoteKeys{url: server.URL, onError: func(error) {}}
	v := verifier(t, orgRule+"jwt: {jwks: '"+server.URL+"'}")
	v.key = keys.key
	// publish changes the set while no token comes for an hour.
	publish := func(jwks string) {
		published.Store(jwks)
		keys.mu.Lock()
		defer keys.mu.Unlock()
		keys.tried = time.Time{}
		keys.fetched = time.Now().Add(-time.Hour)
	}
	first, second := newIssuer("1"), newIssuer("2")
	for _, next := range []string{withUnusableKeys(second.jwks()), `{"keys": [` + unusableKeys + `]}`, `{"keys": []}`} {
		publish(withUnusableKeys(first.jwks()))
		wantOrg(t, v, "the first key", first.sign(nil), org)
		publish(next)
		wantOrg(t, v, "the withdrawn key", first.sign(nil), refused)
	}
	publish(second.jwks())
	wantOrg(t, v, "the second key", second.sign(nil), org)
	publish(`{"error": "down"}`)
	wantOrg(t, v, "a known key while the URL gives no set", second.sign(nil), org)
}
