package llm

import (
	"bytes"
	"math"
	"strconv"

	"github.com/go-json-experiment/json/jsontext"
)

// eachItem reads a list. item must read one value.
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

// eachMember reads an object. member must read one value.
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

// unquote uses the scratch only for a text with escapes.
func unquote(scratch *[]byte, quoted jsontext.Value) []byte {
	if bytes.IndexByte(quoted, '\\') < 0 {
		return quoted[1 : len(quoted)-1]
	}
	*scratch, _ = jsontext.AppendUnquote((*scratch)[:0], quoted) // it replaces what is not UTF-8
	return *scratch
}

// eachMemberOf calls member for each one of an object that has been read, even for a name that
// comes twice. It does nothing with any other value.
func eachMemberOf(object jsontext.Value, member func(name string, value jsontext.Value)) {
	if object.Kind() != '{' {
		return
	}
	d := newDecoder(bytes.NewBuffer(object))
	_ = eachMember(d, func(name string) error { // it has been read as JSON
		value, err := d.ReadValue()
		if err == nil {
			member(name, value)
		}
		return err
	})
}

// eachItemOf does the same for a list.
func eachItemOf(list jsontext.Value, item func(jsontext.Value)) {
	if list.Kind() != '[' {
		return
	}
	d := newDecoder(bytes.NewBuffer(list))
	_ = eachItem(d, func() error { // it has been read as JSON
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

// countOf rounds a number up, and holds it between 0 and maxTokens.
func countOf(value jsontext.Value) (count int64, isNumber bool) {
	if value.Kind() != '0' {
		return 0, false
	}
	number, _ := strconv.ParseFloat(string(value), 64) // one that is out of range is infinite
	return int64(math.Ceil(max(min(number, maxTokens), 0))), true
}
