package fallback

import "errors"

// ErrForced is the [Result.Cause] when the origin was skipped because of [Ladder.Force].
var ErrForced = errors.New("the origin is being passed over")

var errNoOrigin = errors.New("there is no origin")

// Error is returned by [Do] when no step of the fallback chain gave a value. Cause is the reason
// why the origin gave none.
type Error struct{ Cause error }

// Error returns a fixed message that is fit to show to users. It leaves out the cause.
func (*Error) Error() string { return "The service is not available right now. Try again shortly." }

// Unwrap returns the cause, for [errors.Is] and [errors.As].
func (e *Error) Unwrap() error { return e.Cause }

type final struct{ error }

func (f final) Unwrap() error { return f.error }

// Final marks an error from the origin as a valid outcome, such as "not found", and not a failure.
// [Do] then returns err itself, and tries no fallback. Final returns nil if err is nil.
func Final(err error) error {
	if err == nil {
		return nil
	}
	return final{err}
}

type unrepeatable struct{ error }

func (u unrepeatable) Unwrap() error { return u.error }

// Unrepeatable marks an error from the origin as that of a call which may have taken effect, such
// as a write that timed out. [Do] then skips the backup, so that the call is not made twice, but
// still tries the stale copy and the static default. Unrepeatable returns nil if err is nil.
func Unrepeatable(err error) error {
	if err == nil {
		return nil
	}
	return unrepeatable{err}
}
