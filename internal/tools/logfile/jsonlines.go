package logfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
)

const (
	// maxNesting is how deep a field such as user.id is looked for.
	maxNesting = 8
	// maxRoles is for how many of a line's fields the last line's names are kept.
	maxRoles = 256
)

// In Weir's own decision log, a field is an attribute. With one of these before it, it is a unit's cost, or a key of the line itself.
const (
	CostPrefix = "cost."
	LogPrefix  = "(decision log)."
)

var (
	errNotObject = errors.New("it is not a JSON object; jq -c '.[]' turns an array into lines")
	errNoTime    = errors.New("it has no time or timestamp field")
)

type jsonParser struct {
	fields  []string
	times   timeParser
	line    bytes.Buffer
	decoder jsontext.Decoder
	// name is the dotted path of the field in hand.
	name []byte
	// roles is by position, since most lines have the same fields in the same order.
	roles    [maxRoles]role
	position int
	time     string
	// logged has the values as a decision log gives them, which count if the line has both marks of one.
	logged                    []Value
	hasVersion, hasAttributes bool
}

// role is what one of the log's names is for.
type role struct {
	name          string
	exact, folded []int
	isTime        bool
	// logged has the fields that it gives in a decision log.
	logged []int
}

func newJSONParser(options Options) *jsonParser {
	return &jsonParser{
		fields: options.Fields,
		times:  timeParser{order: options.DateOrder},
		logged: make([]Value, len(options.Fields)),
	}
}

func (p *jsonParser) parse(line []byte, e *Entry) (err error) {
	if line[0] != '{' {
		return errNotObject
	}
	p.line.Reset()
	p.line.Write(line)
	p.decoder.Reset(&p.line, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	p.name = p.name[:0]
	p.time = ""
	p.position = 0
	p.hasVersion = false
	p.hasAttributes = false
	clear(p.logged)
	if err := p.object(e); err != nil {
		return fmt.Errorf("it is not valid JSON: %.200s", strings.TrimPrefix(err.Error(), "jsontext: "))
	}
	if _, err := p.decoder.ReadToken(); !errors.Is(err, io.EOF) {
		return errors.New("it goes on after its JSON object")
	}
	if p.time == "" {
		return errNoTime
	}
	if p.hasVersion && p.hasAttributes {
		copy(e.Values, p.logged)
	}
	e.Time, err = p.times.parse(p.time)
	return err
}

func (p *jsonParser) object(e *Entry) error {
	prefix := len(p.name)
	_, err := p.decoder.ReadToken()
	for err == nil && p.decoder.PeekKind() != '}' {
		var name jsontext.Value
		name, err = p.decoder.ReadValue()
		if err == nil {
			p.name = appendText(p.name[:prefix], name)
			err = p.value(e)
		}
	}
	if err == nil {
		_, err = p.decoder.ReadToken()
	}
	return err
}

func (p *jsonParser) value(e *Entry) error {
	if p.decoder.PeekKind() == '{' && p.decoder.StackDepth() < maxNesting {
		p.hasAttributes = p.hasAttributes || string(p.name) == "attributes"
		p.name = append(p.name, '.')
		return p.object(e)
	}
	raw, err := p.decoder.ReadValue()
	r := p.role()
	p.hasVersion = p.hasVersion || r.name == "policy_version"
	if kind := raw.Kind(); err != nil || kind == 'n' || kind == '[' || kind == '{' ||
		!r.isTime && r.exact == nil && r.folded == nil && r.logged == nil {
		return err
	}
	var scratch [128]byte
	value := Value{string(appendText(scratch[:0], raw)), true}
	if r.isTime && p.time == "" {
		p.time = value.Text
	}
	for _, i := range r.exact {
		e.Values[i] = value
	}
	for _, i := range r.logged {
		p.logged[i] = value
	}
	for _, i := range r.folded {
		if !e.Values[i].Present {
			e.Values[i] = value
		}
	}
	return nil
}

func (p *jsonParser) role() *role {
	r := &p.roles[p.position%maxRoles]
	p.position++
	if r.name == string(p.name) {
		return r
	}
	name := string(p.name)
	*r = role{name: name, isTime: isTimeName(name)}
	for i, field := range p.fields {
		if name == "attributes."+field || LogPrefix+name == field ||
			name == field && strings.HasPrefix(name, CostPrefix) {
			r.logged = append(r.logged, i)
		}
		if field == name {
			r.exact = append(r.exact, i)
		} else if strings.EqualFold(field, name) {
			r.folded = append(r.folded, i)
		}
	}
	return r
}

// appendText gives a string's text, or the JSON of a number or boolean.
func appendText(b []byte, raw jsontext.Value) []byte {
	if raw[0] != '"' {
		return append(b, raw...)
	}
	if bytes.IndexByte(raw, '\\') < 0 {
		return append(b, raw[1:len(raw)-1]...)
	}
	b, _ = jsontext.AppendUnquote(b, raw) // invalid UTF-8 is replaced
	return b
}
