// Package utf8text converts text with a byte order mark, as some editors and Windows tools save it,
// into plain UTF-8. No other package decodes byte order marks.
package utf8text

import (
	"bytes"
	"io"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// BOM is the byte order mark in UTF-8.
const BOM = "\ufeff"

// NewReader returns a reader of a file's text. It drops a byte order mark at the start, and
// converts UTF-16 that starts with a mark. Other text passes unchanged, even if it is not UTF-8.
func NewReader(file io.Reader) io.Reader {
	return transform.NewReader(file, unicode.BOMOverride(transform.Nop))
}

// Decode returns the file's text, converted in the same way as by NewReader.
func Decode(file []byte) ([]byte, error) {
	return io.ReadAll(NewReader(bytes.NewReader(file)))
}

// TrimBOM drops a byte order mark from text that its protocol requires to be UTF-8, such as a JSON
// body. It does not allocate.
func TrimBOM(text []byte) []byte {
	return bytes.TrimPrefix(text, []byte(BOM))
}
