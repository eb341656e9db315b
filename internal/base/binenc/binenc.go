// Package binenc strings varints and short texts together, for snapshots and
// tickets.
package binenc

import "encoding/binary"

// Ints appends numbers.
func Ints(b []byte, numbers ...int64) []byte {
	for _, n := range numbers {
		b = binary.AppendVarint(b, n)
	}
	return b
}

// Text appends text after its length.
func Text[T string | []byte](b []byte, text T) []byte {
	return append(Ints(b, int64(len(text))), text...)
}

// Reader reads what was appended. After a failure it returns only zeros, so
// callers check Failed once.
type Reader struct {
	rest   []byte
	failed bool
}

// NewReader reads from b.
func NewReader(b []byte) *Reader { return &Reader{rest: b} }

// More reports whether anything is left.
func (r *Reader) More() bool { return len(r.rest) > 0 }

// Failed reports whether the input was cut short or malformed.
func (r *Reader) Failed() bool { return r.failed }

// Int reads a number.
func (r *Reader) Int() int64 {
	n, size := binary.Varint(r.rest)
	if size <= 0 {
		*r = Reader{failed: true}
		return 0
	}
	r.rest = r.rest[size:]
	return n
}

// Count reads the number of items that follow, each of at least one byte.
func (r *Reader) Count() int {
	n := r.Int()
	if n < 0 || n > int64(len(r.rest)) {
		*r = Reader{failed: true}
		return 0
	}
	return int(n)
}

// Text reads a text, which shares the input's memory.
func (r *Reader) Text() []byte {
	n := r.Count()
	text := r.rest[:n]
	r.rest = r.rest[n:]
	return text
}

// Header appends names and values in turn. Nothing can follow it.
func Header(b []byte, header map[string][]string) []byte {
	for name, values := range header {
		for _, value := range values {
			b = Text(Text(b, name), value)
		}
	}
	return b
}

// Header reads all that is left.
func (r *Reader) Header() map[string][]string {
	header := map[string][]string{}
	for r.More() {
		name := string(r.Text())
		header[name] = append(header[name], string(r.Text()))
	}
	return header
}
