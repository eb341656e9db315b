package llm

import (
	"bytes"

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
		if token, err = d.ReadToken(); err != nil || token.Kind() == '}' {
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
