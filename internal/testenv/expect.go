package testenv

import (
	"fmt"
	"strings"
	"testing"
)

// Equal reports an error, and lets the test go on, unless got is want. what says what was compared.
func Equal[T comparable](tb testing.TB, what string, got, want T) {
	tb.Helper()
	if got != want {
		tb.Errorf("%.200s: got %v, want %v", what, got, want)
	}
}

// EqualText is like Equal, but compares the values as fmt.Sprint prints them.
func EqualText(tb testing.TB, what string, got, want any) {
	tb.Helper()
	Equal(tb, what, fmt.Sprint(got), fmt.Sprint(want))
}

// Prints reports an error unless the values, printed with spaces between them, are the wanted text.
func Prints(tb testing.TB, want string, got ...any) {
	tb.Helper()
	if text := strings.TrimSpace(fmt.Sprintln(got...)); text != want {
		tb.Errorf("got  %s\nwant %s", text, want)
	}
}

// NoError ends the test if err is not nil.
func NoError(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// Must returns a function that takes the two results of a call, ends the test if the error is not
// nil, and otherwise returns the value. It is used as in Must[int](t)(strconv.Atoi(text)).
func Must[T any](tb testing.TB) func(T, error) T {
	return func(value T, err error) T {
		tb.Helper()
		NoError(tb, err)
		return value
	}
}
