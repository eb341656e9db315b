package httpattrs

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	maxTokenSize = 16 << 10
	// clockLeeway is how far the issuer's clock may differ from this node's.
	clockLeeway = 5 * time.Second
)

// reportedCauses are the reasons for refusing a token that the client is told.
var reportedCauses = []error{
	jwt.ErrTokenMalformed,
	jwt.ErrTokenExpired,
	jwt.ErrTokenNotValidYet,
	jwt.ErrTokenInvalidIssuer,
	jwt.ErrTokenInvalidAudience,
	jwt.ErrTokenRequiredClaimMissing,
}

// verifier checks JWTs against a policy's keys, issuer and audience.
type verifier struct {
	config policy.JWT
	parser *jwt.Parser
	key    jwt.Keyfunc
}

// newVerifier returns a verifier that accepts only the algorithms that suit the kind of key, so
// that no token can make it use a public key as a shared secret.
func newVerifier(config policy.JWT, onFetchError func(error)) (*verifier, error) {
	v := &verifier{config: config}
	algorithms := strings.Fields("RS256 RS384 RS512 PS256 PS384 PS512 ES256 ES384 ES512 EdDSA")
	switch {
	case config.JWKSURL != "":
		v.key = (&remoteKeys{url: config.JWKSURL, onError: onFetchError}).key
	case config.JWKS != "":
		keys, _, err := readKeys([]byte(config.JWKS))
		if err != nil {
			return nil, fmt.Errorf("read the policy's jwks: %w", err)
		}
		v.key = keys.Keyfunc
	case config.SecretEnv != "":
		secret := []byte(os.Getenv(config.SecretEnv))
		if len(secret) == 0 {
			return nil, fmt.Errorf("the policy takes its JWT secret from %s, which is not set", config.SecretEnv)
		}
		v.key = func(*jwt.Token) (any, error) { return secret, nil }
		algorithms = strings.Fields("HS256 HS384 HS512")
	default:
		key, err := config.Key()
		v.key = func(*jwt.Token) (any, error) { return key, err }
	}
	options := []jwt.ParserOption{
		jwt.WithValidMethods(algorithms),
		jwt.WithLeeway(clockLeeway),
		jwt.WithIssuer(config.Issuer),
	}
	if config.Audience != "" {
		options = append(options, jwt.WithAudience(config.Audience))
	}
	v.parser = jwt.NewParser(options...)
	return v, nil
}

// claims verifies the request's bearer token, and returns its claims as JSON. It returns nil if the
// request has no token, or if bearerIsKey is set and the token does not look like a JWT.
func (v *verifier) claims(r *http.Request, bearerIsKey bool) ([]byte, error) {
	header, err := singleValue(policy.Source{Place: policy.Header, Field: "Authorization"}, r.Header["Authorization"])
	token, isBearer := cutBearer(header)
	if err != nil || !isBearer || bearerIsKey && strings.Count(token, ".") != 2 {
		return nil, err
	}
	err = jwt.ErrTokenMalformed
	if len(token) <= maxTokenSize {
		_, err = v.parser.Parse(token, v.key)
	}
	switch {
	case err == nil:
		return v.parser.DecodeSegment(strings.Split(token, ".")[1])
	case errors.Is(err, errNoKeys):
		return nil, httperr.New(http.StatusServiceUnavailable, errNoKeys.Error())
	}
	for _, cause := range reportedCauses {
		if errors.Is(err, cause) {
			return nil, httperr.New(http.StatusUnauthorized, "the JWT is invalid: "+cause.Error())
		}
	}
	return nil, httperr.New(http.StatusUnauthorized, "the JWT is invalid: no known key signed it")
}
