// Package token is how callers prove who they are to a node.
package token

import (
	"crypto/subtle"
	"errors"
	"strings"
)

// Header carries a token. Authorization does not, since proxies relay the end user's.
const Header = "Weir-Token"

// Check refuses a token that a header could not carry unchanged.
func Check(token string) error {
	if strings.ContainsFunc(token, func(r rune) bool { return r < ' ' || r > '~' }) {
		return errors.New("a token must be one line of printable ASCII")
	}
	return nil
}

// Matches takes no longer for a guess that is partly right.
func Matches(sent, token string) bool {
	return subtle.ConstantTimeCompare([]byte(sent), []byte(token)) == 1
}
