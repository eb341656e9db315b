package jwtauth

import (
	"crypto/ed25519"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/testenv"
)

const refused = "Unauthorized"

type issuer struct {
	id      string
	public  ed25519.PublicKey
	private ed25519.PrivateKey
}

func newIssuer(id string) issuer {
	public, private, _ := ed25519.GenerateKey(nil)
	return issuer{id, public, private}
}

func (i issuer) jwks() string {
	return fmt.Sprintf(`{"keys": [{"kty": "OKP", "crv": "Ed25519", "kid": %q, "x": %q}]}`, i.id, base64.RawURLEncoding.EncodeToString(i.public))
}

func (i issuer) signWith(method jwt.SigningMethod, key any, changes jwt.MapClaims) string {
	claims := jwt.MapClaims{"org": map[string]any{"id": 12345678901234567}, "iss": "us", "aud": "api", "exp": time.Now().Add(time.Hour).Unix()}
	maps.Copy(claims, changes)
	token := jwt.NewWithClaims(method, claims)
	token.Header["kid"] = i.id
	text, _ := token.SignedString(key)
	return text
}

func (i issuer) sign(changes jwt.MapClaims) string {
	return i.signWith(jwt.SigningMethodEdDSA, i.private, changes)
}

// verifier returns the Verifier for a policy with the given jwt setting.
func verifier(t *testing.T, setting string) *Verifier {
	t.Helper()
	p, err := policy.ParseIn("", []byte("limits: []\n"+setting))
	if err != nil {
		t.Fatal(err)
	}
	v, err := NewVerifier(*p.Sources.JWT, func(error) {})
	if err != nil {
		t.Fatal(err)
	}
	return v
}

// wantOrg checks the token's claim org.id, or the status with which the token is refused.
func wantOrg(t *testing.T, v *Verifier, what, token, want string) {
	t.Helper()
	var claims struct{ Org struct{ ID json.Number } }
	content, err := v.Claims(token)
	if err == nil {
		err = json.Unmarshal(content, &claims)
	}
	got := claims.Org.ID.String()
	if problem, ok := errors.AsType[httperr.Problem](err); ok {
		got = http.StatusText(problem.Status)
	}
	if got != want {
		t.Errorf("%s: got %q and error %v, want %q", what, got, err, want)
	}
}

const (
	orgRule = "attributes: {org: {jwt: org.id}}\n"
	org     = "12345678901234567"
)

func TestOnlyAVerifiedTokenGivesClaims(t *testing.T) {
	us := newIssuer("1")
	der, _ := x509.MarshalPKIXPublicKey(us.public)
	key := pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der})
	for _, keys := range []string{"key: " + testenv.File(t, "key.pem", string(key)), "jwks: " + testenv.File(t, "jwks.json", us.jwks())} {
		v := verifier(t, orgRule+"jwt: {issuer: us, audience: api, "+keys+"}")
		wantOrg(t, v, "a good token", us.sign(nil), org)
		for what, token := range map[string]string{
			"expired":                    us.sign(jwt.MapClaims{"exp": time.Now().Add(-time.Minute).Unix()}),
			"another issuer":             us.sign(jwt.MapClaims{"iss": "them"}),
			"another audience":           us.sign(jwt.MapClaims{"aud": "web"}),
			"another key":                newIssuer("1").sign(nil),
			"unsigned":                   us.signWith(jwt.SigningMethodNone, jwt.UnsafeAllowNoneSignatureType, nil),
			"the public key as a secret": us.signWith(jwt.SigningMethodHS256, key, nil),
			"rubbish":                    "abc",
		} {
			wantOrg(t, v, what, token, refused)
		}
	}
	t.Setenv("TEST_JWT_SECRET", "shared")
	shared := verifier(t, orgRule+"jwt: {secret_env: TEST_JWT_SECRET}")
	wantOrg(t, shared, "a shared secret", us.signWith(jwt.SigningMethodHS256, []byte("shared"), nil), org)
	wantOrg(t, shared, "a wrong secret", us.signWith(jwt.SigningMethodHS256, []byte("other"), nil), refused)
}

func TestKeysAtAURLRotateAndOutliveItsOutage(t *testing.T) {
	var published atomic.Value
	var fetches atomic.Int64
	published.Store("")
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fetches.Add(1)
		fmt.Fprint(w, published.Load())
	}))
	defer server.Close()
	first, second := newIssuer("1"), newIssuer("2")
	keys := &remoteKeys{url: server.URL, onError: func(error) {}}
	v := verifier(t, orgRule+"jwt: {jwks: '"+server.URL+"'}")
	v.key = keys.key
	publish := func(jwks string) {
		published.Store(jwks)
		keys.tried = time.Time{}
	}
	wantOrg(t, v, "before any keys", first.sign(nil), "Service Unavailable")
	publish(first.jwks())
	wantOrg(t, v, "the first key", first.sign(nil), org)
	keys.tried = time.Now().Add(time.Hour)
	wantOrg(t, v, "an unknown key", second.sign(nil), refused)
	if fetches.Load() != 2 {
		t.Errorf("there were %d fetches", fetches.Load())
	}
	publish("")
	wantOrg(t, v, "an unknown key in an outage", second.sign(nil), refused)
	wantOrg(t, v, "a known key in an outage", first.sign(nil), org)
	publish(second.jwks())
	wantOrg(t, v, "the second key", second.sign(nil), org)
	wantOrg(t, v, "a withdrawn key", first.sign(nil), refused)
}
