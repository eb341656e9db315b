package httpattrs

import (
	"bytes"
	"math"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
)

// readJSON finds a field such as user.email, whether the dot is nesting or part of a name.
// same compares names.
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

// readObject reads an object in which the rest of the field's name is to be found.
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

// cutParent returns what follows the name and a dot at the start of the path.
func cutParent(path, name string, same func(a, b string) bool) (inner string, found bool) {
	for i := range len(path) {
		if path[i] == '.' && same(path[:i], name) {
			return path[i+1:], true
		}
	}
	return "", false
}

// textOf spells a whole number in one way, since a backend reads 7, 7.0 and 70e-1 as one account.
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
