package refusal

import (
	"strings"
	"unicode"
	"unicode/utf8"
)

// The longest reason and the longest name that the control plane stores, in bytes.
const (
	MaxReasonSize = 2000
	MaxNameSize   = 200
)

// CheckText refuses a text that has more than longest bytes, is not UTF-8, or has a control
// character. Line ends are allowed, since a reason may be a commit message. The refusal calls the
// text by the noun what.
func CheckText(what, text string, longest int) error {
	if len(text) > longest {
		return Invalid.New("the %s is longer than %d bytes", what, longest)
	}
	isControl := func(r rune) bool { return unicode.IsControl(r) && !unicode.IsSpace(r) }
	if !utf8.ValidString(text) || strings.ContainsFunc(text, isControl) {
		return Invalid.New("the %s has a control character, or is not UTF-8", what)
	}
	return nil
}

// CheckReason refuses a reason that is blank, or that CheckOptionalReason refuses.
func CheckReason(reason string) error {
	if strings.TrimSpace(reason) == "" {
		return Invalid.New("give a reason")
	}
	return CheckOptionalReason(reason)
}

// CheckOptionalReason applies CheckText to a reason, which may be empty.
func CheckOptionalReason(reason string) error { return CheckText("reason", reason, MaxReasonSize) }

// CheckOwner applies CheckText to the name of an owner, which may be empty.
func CheckOwner(owner string) error { return CheckText("owner", owner, MaxNameSize) }
