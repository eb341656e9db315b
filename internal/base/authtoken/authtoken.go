// Package authtoken is how callers prove who they are to a node.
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

// Header carries a token. Authorization does not, since proxies relay the end user's.
const Header = "Weir-Token"

// OrBearer is the token in Header, or else in Authorization, for a listener that no proxy relays to.
func OrBearer(h http.Header) string {
	return cmp.Or(h.Get(Header), strings.TrimPrefix(h.Get("Authorization"), "Bearer "))
}

// Check refuses a token that a header could not carry unchanged.
func Check(token string) error {
	if strings.ContainsFunc(token, func(r rune) bool { return r < ' ' || r > '~' }) {
		return errors.New("a token must be one line of printable ASCII")
	}
	return nil
}

// New makes one with 128 random bits.
func New() string { return "weir_" + rand.Text() }

var madePattern = regexp.MustCompile(`weir_[A-Z2-7]{26,}`)

// IsMade reports whether the text has in it one that New made.
func IsMade(text string) bool { return madePattern.MatchString(text) }

// Redact takes those out.
func Redact(text string) string { return madePattern.ReplaceAllString(text, "weir_…") }

// Digest is what is stored of one. With so many random bits, a fast hash is enough.
func Digest(token string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(token))) }

// Matches takes no longer for a guess that is partly right.
func Matches(sent, token string) bool {
	return subtle.ConstantTimeCompare([]byte(sent), []byte(token)) == 1
}
