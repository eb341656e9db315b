// Package binenc encodes sequences of varints and length-prefixed strings. Snapshots, tickets and
// other stored formats use it.
package binenc

import "encoding/binary"

// Ints appends each number to b as a signed varint, and returns the extended slice.
func Ints(b []byte, numbers ...int64) []byte {
	for _, n := range numbers {
		b = binary.AppendVarint(b, n)
	}
	return b
}

// Text appends the length of text and then its bytes to b, and returns the extended slice.
func Text[T string | []byte](b []byte, text T) []byte {
	return append(Ints(b, int64(len(text))), text...)
}

// Reader decodes the values that Ints, Text and Header wrote. After a failure every read returns a
// zero value, so callers need to check Failed only once, at the end. A Reader is not safe for
// concurrent use.
type Reader struct {
	rest   []byte
	failed bool
}

// NewReader returns a Reader of b. It does not copy b.
func NewReader(b []byte) *Reader { return &Reader{rest: b} }

// More reports whether any input is left to read.
func (r *Reader) More() bool { return len(r.rest) > 0 }

// Failed reports whether any read so far found truncated or malformed input.
func (r *Reader) Failed() bool { return r.failed }

// Int reads one varint. It returns 0 on failure.
func (r *Reader) Int() int64 {
	n, size := binary.Varint(r.rest)
	if size <= 0 {
		*r = Reader{failed: true}
		return 0
	}
	r.rest = r.rest[size:]
	return n
}

// Count reads the length of a list whose items take at least one byte each. It fails and returns 0
// if the length is negative or exceeds the remaining input, so the result is safe to allocate for.
func (r *Reader) Count() int {
	n := r.Int()
	if n < 0 || n > int64(len(r.rest)) {
		*r = Reader{failed: true}
		return 0
	}
	return int(n)
}

// Text reads one length-prefixed string. The result shares the input's memory.
func (r *Reader) Text() []byte {
	n := r.Count()
	text := r.rest[:n]
	r.rest = r.rest[n:]
	return text
}

// Header appends an HTTP header to b as alternating names and values, and returns the extended
// slice. No count is written, so the header must be the last thing in b.
func Header(b []byte, header map[string][]string) []byte {
	for name, values := range header {
		for _, value := range values {
			b = Text(Text(b, name), value)
		}
	}
	return b
}

// Header reads all the remaining input as an HTTP header.
func (r *Reader) Header() map[string][]string {
	header := map[string][]string{}
	for r.More() {
		name := string(r.Text())
		header[name] = append(header[name], string(r.Text()))
	}
	return header
}
