package httpattrs

import (
	"crypto/ed25519"
	"testing"

	"github.com/golang-jwt/jwt/v5"
)

func TestOnlyAVerifiedClaimBecomesAnAttribute(t *testing.T) {
	const orgRule = "attributes: {org: {jwt: org.id}}\n"
	bearer := func(method jwt.SigningMethod, key any) []string {
		claims := jwt.MapClaims{"org": map[string]any{"id": 12345678901234567}}
		token, err := jwt.NewWithClaims(method, claims).SignedString(key)
		if err != nil {
			t.Fatal(err)
		}
		return []string{"Authorization", "Bearer " + token}
	}
	_, private, _ := ed25519.GenerateKey(nil)
	t.Setenv("TEST_JWT_SECRET", "shared")
	shared := extractor(t, orgRule+"jwt: {secret_env: TEST_JWT_SECRET}")
	for _, c := range []struct {
		what    string
		x       *Extractor
		headers []string
		want    string
	}{
		{"a good token", shared, bearer(jwt.SigningMethodHS256, []byte("shared")), "12345678901234567"},
		{"a wrong secret", shared, bearer(jwt.SigningMethodHS256, []byte("other")), "Unauthorized"},
		{"rubbish", shared, []string{"Authorization", "Bearer abc"}, "Unauthorized"},
		{"no token", shared, nil, ""},
		{"no keys", extractor(t, orgRule), bearer(jwt.SigningMethodEdDSA, private), "Unauthorized"},
	} {
		if got := valueOf(c.x, request("/", "", c.headers...), "org"); got != c.want {
			t.Errorf("%s: got %q, want %q", c.what, got, c.want)
		}
	}
}
