// Package reuse helps the hot path fill slices that it keeps between calls.
package reuse

// Next lengthens a slice by one and returns that element, which may hold old
// values: set every field. Appending a struct builds it on the stack and then
// copies it, and the copy stalls on those stores for about 10 ns.
func Next[T any](s *[]T) *T {
	n := len(*s)
	if n == cap(*s) {
		*s = append(*s, *new(T))
	}
	*s = (*s)[:n+1]
	return &(*s)[n]
}
