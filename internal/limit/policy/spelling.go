package policy

import (
	"crypto/sha256"
	"encoding/hex"
	"strings"
)

// spelling says how an attribute's values are normalised: put in lower case, hashed, both or
// neither.
type spelling struct{ lowercase, secret bool }

const digestPrefix = "sha256:"

// isDigest reports whether text has the form that appendDigest gives.
func isDigest(text string) bool {
	digits, ok := strings.CutPrefix(text, digestPrefix)
	return ok && len(digits) == 2*sha256.Size && strings.Trim(digits, "0123456789abcdef") == ""
}

// appendDigest appends "sha256:" and the hash of text in hex. Counters' keys contain it, so it is a
// stored format.
func appendDigest(b []byte, text string) []byte {
	// Hashing in place spares a long secret an allocation.
	from := len(b)
	b = append(b, text...)
	sum := sha256.Sum256(b[from:])
	return hex.AppendEncode(append(b[:from], digestPrefix...), sum[:])
}

// normalize converts a value from the policy or its lookup's rows to the form that a request's
// value is given. Such a value may be a secret's digest, which is not hashed again. An end user's
// request may not give a digest.
func (s spelling) normalize(text string) string {
	if s.secret {
		if lower := strings.ToLower(text); isDigest(lower) {
			return lower
		}
	}
	if s.lowercase {
		text = strings.ToLower(text)
	}
	if s.secret && text != "" {
		text = string(appendDigest(nil, text))
	}
	return text
}

// Normalize converts an attribute's value, as an operator typed it, to the form that limits see.
// For example, a secret becomes its digest, and a path is cleaned as by NormalPath.
func (p *Policy) Normalize(name, text string) string {
	a, known := p.attributes.find(name)
	if !known {
		return text
	}
	if isBuiltIn(name) && text != "" {
		var one request
		one.load(&p.attributes, []string{name, text})
		return one.values[a].text
	}
	return p.attributes.spellings[a].normalize(text)
}
