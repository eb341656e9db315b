package policy

import (
	"crypto/sha256"
	"encoding/hex"
	"strings"
)

// spelling is how a policy has an attribute's values rewritten.
type spelling struct{ lowercase, secret bool }

const digestPrefix = "sha256:"

func isDigest(text string) bool {
	digits, ok := strings.CutPrefix(text, digestPrefix)
	return ok && len(digits) == 2*sha256.Size && strings.Trim(digits, "0123456789abcdef") == ""
}

func appendDigest(b []byte, text string) []byte {
	// Hashing in place spares a long secret an allocation.
	from := len(b)
	b = append(b, text...)
	sum := sha256.Sum256(b[from:])
	return hex.AppendEncode(append(b[:from], digestPrefix...), sum[:])
}

// normalize gives a value from the policy or its rows as requests will have it. A
// secret may be written as its digest there. In a request it may not.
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

// Spell gives a value that an operator typed as requests will have it, so a secret as its digest.
func (p *Policy) Spell(name, text string) string {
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
