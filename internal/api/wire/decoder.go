// Package wire defines the HTTP form of the decision API, for both nodes and clients.
//
// A node reads requests with decoder.go and request.go, and a client writes them with encode.go.
// response.go has the response bodies, denial.go the error that an end user sees, and headers.go
// and quota.go the rate limit headers.
package wire

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/weirhq/weir/internal/base/utf8text"
	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Decoder parses the JSON bodies of requests. Its errors are fit to show to the sender. The zero
// value is ready to use, and can be reused for many bodies. It is not safe for concurrent use.
type Decoder struct {
	json jsontext.Decoder
	// body is one copy of the whole body. Decoded strings are slices of it, and so need no
	// allocation of their own.
	body string
}

// document starts decoding body, calls read to consume one JSON value, and checks that nothing
// follows that value.
func (d *Decoder) document(body *bytes.Buffer, read func() error) error {
	body.Next(body.Len() - len(utf8text.TrimBOM(body.Bytes())))
	d.body = body.String()
	if strings.TrimSpace(d.body) == "" {
		return errors.New("the body is empty; send a JSON object")
	}
	d.json.Reset(body)
	err := read()
	if err == nil {
		if _, err := d.json.ReadToken(); !errors.Is(err, io.EOF) {
			return errors.New("the body goes on after its JSON object")
		}
	}
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		return fmt.Errorf("the body is not valid JSON: %.200s", strings.TrimPrefix(syntax.Error(), "jsontext: "))
	}
	return err
}

// scalar consumes the next value. It returns the unquoted text of a string, and the raw JSON of any
// other kind of value.
func (d *Decoder) scalar() (text string, kind jsontext.Kind, err error) {
	raw, err := d.json.ReadValue()
	if err != nil {
		return "", 0, err
	}
	end := int(d.json.InputOffset())
	text = d.body[end-len(raw) : end]
	kind = raw.Kind()
	if kind != '"' {
		return text, kind, nil
	}
	if !strings.Contains(text, `\`) {
		return text[1 : len(text)-1], kind, nil
	}
	unquoted, err := jsontext.AppendUnquote(nil, text)
	return string(unquoted), kind, err
}

// wrongKind returns the error for a value of the wrong JSON type. It skips the value first, so that
// a syntax error inside the value is reported instead.
func (d *Decoder) wrongKind(what, want string) error {
	if err := d.json.SkipValue(); err != nil {
		return err
	}
	return fmt.Errorf("%s must be %s", what, want)
}

// object reads a JSON object, and calls member to consume each value that is not null.
func (d *Decoder) object(what string, member func(name string) error) error {
	if d.json.PeekKind() != '{' {
		return d.wrongKind(what, "an object")
	}
	_, err := d.json.ReadToken()
	for err == nil && d.json.PeekKind() != '}' {
		var name string
		name, _, err = d.scalar()
		if err != nil {
			break
		}
		if d.json.PeekKind() == 'n' {
			err = d.json.SkipValue()
		} else {
			err = member(name)
		}
	}
	if err == nil {
		_, err = d.json.ReadToken()
	}
	return err
}

func unknownKey(name string, known ...string) error {
	return fmt.Errorf("unknown key %.64q; %s", name, yamlfile.Suggest(name, known))
}

func (d *Decoder) text(what string) (string, error) {
	if d.json.PeekKind() != '"' {
		return "", d.wrongKind(what, "a string")
	}
	text, _, err := d.scalar()
	return text, err
}

func (d *Decoder) boolean(what string) (bool, error) {
	if kind := d.json.PeekKind(); kind != 't' && kind != 'f' {
		return false, d.wrongKind(what, "true or false")
	}
	_, kind, err := d.scalar()
	return kind == 't', err
}

func (d *Decoder) number(what string, least, most float64) (float64, error) {
	if d.json.PeekKind() != '0' {
		return 0, d.wrongKind(what, "a number")
	}
	text, _, err := d.scalar()
	if err != nil {
		return 0, err
	}
	n, err := strconv.ParseFloat(text, 64)
	if err != nil || n < least || n > most {
		return 0, fmt.Errorf("%s must be from %.0f to %.0f", what, least, most)
	}
	return n, nil
}

func (d *Decoder) milliseconds(what string, most time.Duration) (time.Duration, error) {
	n, err := d.number(what, 0, float64(most.Milliseconds()))
	return time.Duration(n * float64(time.Millisecond)), err
}

// costs appends to costs. The value is either a number of requests, or an object of amounts by
// unit.
func (d *Decoder) costs(what string, costs *[]amount.Cost) error {
	add := func(unit string) error {
		text, kind, err := d.scalar()
		if err != nil {
			return err
		}
		if kind != '0' {
			return fmt.Errorf("the cost in %.64q must be a number", unit)
		}
		n, err := amount.Parse(text)
		if err != nil {
			return fmt.Errorf("the cost in %.64q %w", unit, err)
		}
		*costs = append(*costs, amount.Cost{Unit: unit, Amount: n})
		if len(*costs) > policy.MaxCosts {
			return fmt.Errorf("%s has more than %d units", what, policy.MaxCosts)
		}
		return nil
	}
	switch d.json.PeekKind() {
	case '0':
		return add(amount.Requests)
	case '{':
		return d.object(what, add)
	}
	return d.wrongKind(what, `a number of requests, or an object like {"tokens": 500}`)
}
