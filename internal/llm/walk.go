package llm

import (
	"bytes"
	"math"
	"strconv"

	"github.com/go-json-experiment/json/jsontext"
)

// eachItem reads an array from d, and calls item for each element. item must read exactly one
// value.
func eachItem(d *jsontext.Decoder, item func() error) error {
	_, err := d.ReadToken()
	for err == nil && d.PeekKind() != ']' {
		err = item()
	}
	if err == nil {
		_, err = d.ReadToken()
	}
	return err
}

// eachMember reads an object from d, and calls member with each name. member must read exactly one
// value.
func eachMember(d *jsontext.Decoder, member func(name string) error) error {
	_, err := d.ReadToken()
	for err == nil {
		var token jsontext.Token
		token, err = d.ReadToken()
		if err != nil || token.Kind() == '}' {
			break
		}
		err = member(token.String())
	}
	return err
}

// unquote returns the text of a JSON string. The result aliases quoted, or *scratch if the string
// has escapes.
func unquote(scratch *[]byte, quoted jsontext.Value) []byte {
	if bytes.IndexByte(quoted, '\\') < 0 {
		return quoted[1 : len(quoted)-1]
	}
	*scratch, _ = jsontext.AppendUnquote((*scratch)[:0], quoted) // invalid UTF-8 is replaced
	return *scratch
}

// eachMemberOf calls member for each member of an object that has already been read, including
// repeated names. It does nothing if the value is not an object.
func eachMemberOf(object jsontext.Value, member func(name string, value jsontext.Value)) {
	if object.Kind() != '{' {
		return
	}
	d := newDecoder(bytes.NewBuffer(object))
	_ = eachMember(d, func(name string) error { // the object is known to be valid JSON
		value, err := d.ReadValue()
		if err == nil {
			member(name, value)
		}
		return err
	})
}

// eachItemOf calls item for each element of an array that has already been read. It does nothing if
// the value is not an array.
func eachItemOf(list jsontext.Value, item func(jsontext.Value)) {
	if list.Kind() != '[' {
		return
	}
	d := newDecoder(bytes.NewBuffer(list))
	_ = eachItem(d, func() error { // the array is known to be valid JSON
		value, err := d.ReadValue()
		if err == nil {
			item(value)
		}
		return err
	})
}

// textOf returns the text of a string, and the JSON of any other value.
func textOf(value jsontext.Value) string {
	if value.Kind() != '"' {
		return string(value)
	}
	return string(unquote(new([]byte), value))
}

// countOf returns a JSON number rounded up and clamped to the range from 0 to maxTokens. isNumber
// is false for any other value.
func countOf(value jsontext.Value) (count int64, isNumber bool) {
	if value.Kind() != '0' {
		return 0, false
	}
	number, _ := strconv.ParseFloat(string(value), 64) // a number out of range parses as infinite
	return int64(math.Ceil(max(min(number, maxTokens), 0))), true
}
