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
	// maxRoles is how many of a line's JSON fields have their fieldRole, the wanted fields that
	// they supply, cached for the next line.
	maxRoles = 256
)

// In Weir's own decision log, a plain name in Options.Fields refers to an attribute. These prefixes
// select the other parts of a line.
const (
	// CostPrefix, followed by a unit, names the request's cost in that unit.
	CostPrefix = "cost."
	// LogPrefix, followed by a key, names that key of the line itself.
	LogPrefix = "(decision log)."
)

var (
	errNotObject = errors.New("it is not a JSON object; jq -c '.[]' turns an array into lines")
	errNoTime    = errors.New("it has no time or timestamp field")
)

// jsonParser parses one JSON object on each line. Nested fields have dotted names, such as user.id.
type jsonParser struct {
	fields  []string
	times   timeParser
	line    bytes.Buffer
	decoder jsontext.Decoder
	// name is the dotted path of the field that is being read.
	name []byte
	// roles caches which wanted fields each JSON field supplies. It is indexed by position in the
	// line, since most lines have the same fields in the same order.
	roles    [maxRoles]fieldRole
	position int
	time     string
	// logged holds the wanted fields' values for the case that the line is from Weir's decision
	// log. They are used if the line has both a policy_version and an attributes object.
	logged                    []Value
	hasVersion, hasAttributes bool
}

// fieldRole tells which of the wanted fields a JSON field supplies.
type fieldRole struct {
	name string
	// exact holds the indexes of the wanted fields with this very name, and otherCase those of the
	// fields whose names differ only in letter case.
	exact, otherCase []int
	isTime           bool
	// logged holds the indexes of the wanted fields that this field supplies in a decision log.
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

// value reads the value of the current JSON field, and stores it in each wanted field that the JSON
// field supplies.
func (p *jsonParser) value(e *Entry) error {
	if p.decoder.PeekKind() == '{' && p.decoder.StackDepth() < maxNesting {
		p.hasAttributes = p.hasAttributes || string(p.name) == "attributes"
		p.name = append(p.name, '.')
		return p.object(e)
	}
	raw, err := p.decoder.ReadValue()
	r := p.role()
	p.hasVersion = p.hasVersion || r.name == "policy_version"
	kind := raw.Kind()
	isWanted := r.isTime || r.exact != nil || r.otherCase != nil || r.logged != nil
	if err != nil || kind == 'n' || kind == '[' || kind == '{' || !isWanted {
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
	for _, i := range r.otherCase {
		if !e.Values[i].Present {
			e.Values[i] = value
		}
	}
	return nil
}

// role returns which wanted fields the current JSON field supplies, and advances to the next
// position in the line.
func (p *jsonParser) role() *fieldRole {
	r := &p.roles[p.position%maxRoles]
	p.position++
	if r.name == string(p.name) {
		return r
	}
	name := string(p.name)
	*r = fieldRole{name: name, isTime: isTimeName(name)}
	for i, field := range p.fields {
		if name == "attributes."+field || LogPrefix+name == field ||
			name == field && strings.HasPrefix(name, CostPrefix) {
			r.logged = append(r.logged, i)
		}
		if field == name {
			r.exact = append(r.exact, i)
		} else if strings.EqualFold(field, name) {
			r.otherCase = append(r.otherCase, i)
		}
	}
	return r
}

// appendText appends the unquoted text of a JSON string, or the raw JSON of a number or a boolean.
func appendText(b []byte, raw jsontext.Value) []byte {
	if raw[0] != '"' {
		return append(b, raw...)
	}
	if bytes.IndexByte(raw, '\\') < 0 {
		return append(b, raw[1:len(raw)-1]...)
	}
	b, _ = jsontext.AppendUnquote(b, raw) // Invalid UTF-8 is replaced, so the error is harmless.
	return b
}
