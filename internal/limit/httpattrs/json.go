package httpattrs

import (
	"bytes"
	"math"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
)

// readJSON collects the field's values from a JSON object. A dot in a name such as user.email may
// mean nesting or be part of a member's name. same compares two names.
func (f *field) readJSON(document []byte, same func(a, b string) bool) {
	decoder := jsontext.NewDecoder(
		bytes.NewBuffer(document),
		jsontext.AllowDuplicateNames(true),
		jsontext.AllowInvalidUTF8(true),
	)
	if decoder.PeekKind() == '{' {
		_ = f.readObject(decoder, f.name, same) // If the document is malformed, the values so far stand.
	}
}

// readObject reads the next object from the decoder, and looks in it for rest, which is the part of
// the field's name that the enclosing objects have not matched.
func (f *field) readObject(decoder *jsontext.Decoder, rest string, same func(a, b string) bool) error {
	if _, err := decoder.ReadToken(); err != nil {
		return err
	}
	for {
		token, err := decoder.ReadToken()
		if err != nil || token.Kind() == '}' {
			return err
		}
		name := token.String()
		inner, isParent := cutParent(rest, name, same)
		isField := same(name, rest)
		kind := decoder.PeekKind()
		switch {
		case isParent && kind == '{':
			err = f.readObject(decoder, inner, same)
		case isField && kind == '{', (isField || isParent) && kind == '[':
			f.isNotPlain = true
			err = decoder.SkipValue()
		case isField && kind != 'n':
			token, err = decoder.ReadToken()
			f.values = append(f.values, f.textOf(token))
		default:
			err = decoder.SkipValue()
		}
		if err != nil {
			return err
		}
	}
}

// cutParent returns the rest of path if path starts with name and a dot.
func cutParent(path, name string, same func(a, b string) bool) (inner string, found bool) {
	for i := range len(path) {
		if path[i] == '.' && same(path[:i], name) {
			return path[i+1:], true
		}
	}
	return "", false
}

// textOf returns a JSON value as text. It gives a whole number one spelling, since a backend reads
// 7, 7.0 and 70e-1 as the same account.
func (f *field) textOf(token jsontext.Token) string {
	text := token.String()
	if f.isSigned || token.Kind() != '0' || !strings.ContainsAny(text, ".eE") {
		return text
	}
	if n, err := strconv.ParseFloat(text, 64); err == nil && n == math.Trunc(n) {
		return strconv.FormatFloat(n, 'f', -1, 64)
	}
	return text
}
