// Package reuse helps the hot path fill slices that it keeps between calls.
package reuse

// Next extends *s by one element and returns a pointer to it. The element may hold stale values, so
// the caller must set every field.
//
// Next is faster than append, which builds a struct on the stack and then copies it. That copy
// stalls on the preceding stores for about 10 ns.
func Next[T any](s *[]T) *T {
	n := len(*s)
	if n == cap(*s) {
		*s = append(*s, *new(T))
	}
	*s = (*s)[:n+1]
	return &(*s)[n]
}
