// Package refusal defines the error for a call that the control plane understood and would not
// carry out. It also has the checks on names and reasons that the control plane's packages share.
//
// A refusal knows nothing of HTTP or of the command line. It has a Kind, which a frontend maps to a
// status, and may have a Hint, for which a frontend adds advice in its own terms.
package refusal

import (
	"errors"
	"fmt"

	"github.com/weirhq/weir/internal/base/yamlfile"
)

// Kind classifies the cause of a refusal.
type Kind int

const (
	// Invalid means that the call is malformed, or has a value that is out of range.
	Invalid Kind = iota + 1
	// Unauthenticated means that the caller's token is missing, wrong or revoked.
	Unauthenticated
	// Forbidden means that the call needs another role, or another person.
	Forbidden
	// NotFound means that the call names something that does not exist.
	NotFound
	// Conflict means that the call does not fit the present state of the control plane.
	Conflict
)

// New returns a refusal of kind k, whose Detail is formatted as by fmt.Sprintf.
func (k Kind) New(format string, args ...any) *Error {
	return &Error{Kind: k, Detail: fmt.Sprintf(format, args...)}
}

// Error is a refusal. The call that returned it has changed nothing.
type Error struct {
	Kind Kind
	// Detail says what is wrong, and is safe to show to the caller.
	Detail string
	// Problems lists the mistakes in a policy that is not valid.
	Problems yamlfile.Problems
	// Hint identifies what the caller can do about the refusal. It is zero if Detail says all.
	Hint Hint
}

// Error returns the Detail.
func (e *Error) Error() string { return e.Detail }

// With sets the code of e's hint, and returns e.
func (e *Error) With(code Code) *Error { return e.WithHint(Hint{Code: code}) }

// WithHint sets e's hint, and returns e.
func (e *Error) WithHint(hint Hint) *Error {
	e.Hint = hint
	return e
}

// IfInvalidPolicy turns an error that lists a policy's mistakes into a refusal. It returns any
// other error, or nil, unchanged.
func IfInvalidPolicy(err error) error {
	problems, ok := errors.AsType[yamlfile.Problems](err)
	if !ok {
		return err
	}
	return &Error{Kind: Invalid, Detail: "the policy is not valid: " + problems[0].String(), Problems: problems}
}
