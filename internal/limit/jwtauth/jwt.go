// Package jwtauth verifies end users' JWTs, as a policy's jwt setting describes. Package httpattrs
// finds the token in a request, and turns the verified claims into attributes.
//
// jwt.go has the Verifier, and jwks.go fetches and caches the keys from a JWKS URL.
package jwtauth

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

// Verifier checks JWTs against a policy's keys, issuer and audience. It is safe for concurrent use.
type Verifier struct {
	config policy.JWT
	parser *jwt.Parser
	key    jwt.Keyfunc
}

// NewVerifier returns a Verifier for a policy's jwt setting. It does no network I/O, and fails if
// the JWKS is invalid or the shared secret is not set. onFetchError is called from another
// goroutine when a JWKS cannot be fetched or has no usable key.
//
// The Verifier accepts only the algorithms that suit the kind of key, so that no token can make it
// use a public key as a shared secret.
func NewVerifier(config policy.JWT, onFetchError func(error)) (*Verifier, error) {
	v := &Verifier{config: config}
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

// Config returns the settings that the Verifier was made with.
func (v *Verifier) Config() policy.JWT { return v.config }

// Claims verifies a token, and returns its claims as JSON. It may block to fetch a JWKS. The error
// for an invalid token is an httperr.Problem with status 401. The status is 503 if no keys have
// been fetched yet.
func (v *Verifier) Claims(token string) ([]byte, error) {
	err := jwt.ErrTokenMalformed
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
