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
