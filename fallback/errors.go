package fallback

import "errors"

// ErrForced is the cause of a result during [Ladder.Force].
var ErrForced = errors.New("the origin is being passed over")

var errNoOrigin = errors.New("there is no origin")

// Error says that no rung answered. Its text is fit for users, and leaves out the cause.
type Error struct{ Cause error }

func (*Error) Error() string { return "The service is not available right now. Try again shortly." }

func (e *Error) Unwrap() error { return e.Cause }

type final struct{ error }

func (f final) Unwrap() error { return f.error }

// Final marks an error of the origin that is an answer, such as "not found".
// [Do] returns it as it was, and tries no other rung. Nil stays nil.
func Final(err error) error {
	if err == nil {
		return nil
	}
	return final{err}
}

type unrepeatable struct{ error }

func (u unrepeatable) Unwrap() error { return u.error }

// Unrepeatable marks the error of a call that may have had an effect, so that
// [Do] does not make it again at the backup. Nil stays nil.
func Unrepeatable(err error) error {
	if err == nil {
		return nil
	}
	return unrepeatable{err}
}
