package weirhttp

import (
	"crypto/ed25519"
	"encoding/base64"
	"fmt"
	"net/http"
	"os"
	"testing"

	"github.com/golang-jwt/jwt/v5"

	"github.com/weirhq/weir/internal/testenv"
)

func TestAKeyThatLeavesItsFileStopsWorking(t *testing.T) {
	public, private, _ := ed25519.GenerateKey(nil)
	file := testenv.File(t, "jwks.json", fmt.Sprintf(`{"keys": [{"kty": "OKP", "crv": "Ed25519", "x": %q}]}`, base64.RawURLEncoding.EncodeToString(public)))
	handler := limited(local(t, "attributes: {user: {jwt: sub}}\nlimits: []\njwt: {jwks: "+file+"}"), nothing)
	token := must(jwt.NewWithClaims(jwt.SigningMethodEdDSA, jwt.MapClaims{"sub": "ann"}).SignedString(private))
	status := func() int { return post(t.Context(), handler, "/", "", "Authorization", "Bearer "+token).Code }
	testenv.Equal(t, "with the key", status(), http.StatusOK)
	testenv.Equal(t, "writing", os.WriteFile(file, []byte(`{"keys": [{"kty": "OKP", "crv": "Ed448", "x": "AA"}]}`), 0o600), nil)
	testenv.Eventually(t, "the key to be withdrawn", func() bool { return status() == http.StatusUnauthorized })
}
