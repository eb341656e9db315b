// Package authtoken generates, validates and compares the tokens with which callers authenticate to
// a node.
package authtoken

import (
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
)

// Header is the HTTP header that carries a token. Weir does not rely on Authorization, because
// proxies forward the end user's credentials in that header.
const Header = "Weir-Token"

// FromHeaders returns the token in the Weir-Token header, or else the bearer token in
// Authorization, or else "". Use it only on a listener to which no proxy forwards end users'
// headers.
func FromHeaders(h http.Header) string {
	return cmp.Or(h.Get(Header), strings.TrimPrefix(h.Get("Authorization"), "Bearer "))
}

// Check returns an error unless the token is printable ASCII, which an HTTP header can carry
// unchanged.
func Check(token string) error {
	if strings.ContainsFunc(token, func(r rune) bool { return r < ' ' || r > '~' }) {
		return errors.New("a token must be one line of printable ASCII")
	}
	return nil
}

// New returns a new token with 128 random bits.
func New() string { return "weir_" + rand.Text() }

var generatedPattern = regexp.MustCompile(`weir_[A-Z2-7]{26,}`)

// ContainsGenerated reports whether text contains something that looks like a token from New.
func ContainsGenerated(text string) bool { return generatedPattern.MatchString(text) }

// Redact returns text with a placeholder in place of everything that looks like a token from New.
func Redact(text string) string { return generatedPattern.ReplaceAllString(text, "weir_…") }

// Digest returns the token's SHA-256 hash in hex, which is stored in place of the token. A fast
// hash is enough, because tokens have too many random bits to guess.
func Digest(token string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(token))) }

// Matches reports whether sent equals token. The comparison takes constant time, so it does not
// reveal how much of a guess is right.
func Matches(sent, token string) bool {
	return subtle.ConstantTimeCompare([]byte(sent), []byte(token)) == 1
}
