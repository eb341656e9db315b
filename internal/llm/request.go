package llm

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// Defaults and bounds of a request.
const (
	MaxBody       = 32 << 20
	DefaultOutput = 1024
	DefaultMedia  = 1000
	maxModelSize  = 200
)

// Request is what a call's body says of its cost.
type Request struct {
	API   API
	Model string
	// Prompt is an estimate, in tokens.
	Prompt int64
	// Cap is the most tokens of one answer, or 0 if none is given. Answers is how many are asked for.
	Cap, Answers int64
	Stream       bool
	// LacksUsage says that the stream would carry none, unless that is asked for.
	LacksUsage bool
	// NamesOthers says that the provider may run models besides Model.
	NamesOthers bool

	body []byte
	// written is the model in the body, which a path may overrule.
	written        string
	model, options span
}

// span is a value's place in the body. It is zero for one that is absent.
type span struct{ from, to int64 }

// invalid never quotes the request.
func invalid(param, problem string) error {
	return Refusal{Status: http.StatusBadRequest, Param: param, Message: cmp.Or(param, "The body") + " " + problem + "."}
}

func knownKeys() [20]string {
	return [...]string{
		"model", "models", "fallbacks", "stream", "stream_options", "background", "max_tokens", "max_completion_tokens", "max_output_tokens", "n", "best_of",
		"messages", "input", "prompt", "suffix", "system", "instructions", "tools", "functions", "response_format",
	}
}

func newDecoder(r io.Reader) *jsontext.Decoder {
	return jsontext.NewDecoder(r, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
}

// Parse counts media tokens for each image, sound or file. Its error is a Refusal.
func (t *Tokenizer) Parse(api API, body []byte, media int64) (*Request, error) {
	r := &Request{API: api, Answers: 1, body: body}
	p := prompt{decoder: newDecoder(bytes.NewBuffer(body)), text: tally{tokenizer: t}, media: media}
	err := r.read(&p)
	if errors.As(err, new(Refusal)) {
		return nil, err
	} else if err != nil {
		return nil, invalid("", fmt.Sprint("is not one JSON object: it goes wrong after byte ", p.decoder.InputOffset()))
	}
	r.written, r.NamesOthers = r.Model, r.NamesOthers || p.toolHasModel
	if r.Prompt = p.text.total() + p.allowed; api == Completions {
		r.Answers = min(r.Answers*max(p.prompts, 1), maxTokens)
	} else if api != Embeddings {
		r.Prompt += tokensPerMessage * (max(p.items, 1) + 1)
	}
	return r, nil
}

var errNotOneObject = errors.New("not one object")

func (r *Request) read(p *prompt) error {
	if first, err := p.decoder.ReadToken(); err != nil || first.Kind() != '{' {
		return errNotOneObject
	}
	known, seen := knownKeys(), uint32(0)
	asksForUsage := false
	for p.decoder.PeekKind() != '}' {
		name, err := p.name()
		if err != nil {
			return err
		}
		// Servers differ in which of two they take, and in whether letter case matters.
		i := slices.IndexFunc(known[:], func(key string) bool { return strings.EqualFold(key, name) })
		if i >= 0 && (seen&(1<<i) != 0 || known[i] != name) {
			return invalid(known[i], "is given twice, or not in lower case")
		} else if i >= 0 {
			seen |= 1 << i
		}
		switch name {
		case "messages", "input", "prompt", "suffix", "system", "instructions":
			err = p.field(name)
		case "tools", "functions":
			err = p.tools()
		case "response_format", "text", "output_config":
			err = p.asWritten()
		default:
			err = r.setting(name, p.decoder, &asksForUsage)
		}
		if err != nil {
			return err
		}
	}
	if _, err := p.decoder.ReadToken(); err != nil {
		return err
	} else if _, err := p.decoder.ReadToken(); err != io.EOF { //nolint:errorlint // a cut value's error wraps another
		return errNotOneObject
	}
	r.LacksUsage = r.Stream && !asksForUsage && (r.API == Chat || r.API == Completions)
	return nil
}

func (r *Request) setting(name string, d *jsontext.Decoder, asksForUsage *bool) error {
	value, err := d.ReadValue()
	if err != nil {
		return err
	}
	at, kind := span{d.InputOffset() - int64(len(value)), d.InputOffset()}, value.Kind()
	if name == "stream_options" {
		r.options = at
	}
	if kind == 'n' {
		return nil
	}
	switch name {
	case "model":
		if r.model = at; len(value) > 6*maxModelSize || json.Unmarshal(value, &r.Model) != nil || !IsModel(r.Model) {
			return invalid(name, fmt.Sprintf("must be a name of at most %d bytes", maxModelSize))
		}
	case "fallbacks", "models":
		r.NamesOthers = r.NamesOthers || string(value) != "[]"
	case "stream", "background":
		switch {
		case kind != 't' && kind != 'f':
			return invalid(name, "must be true or false")
		case name == "stream":
			r.Stream = kind == 't'
		case kind == 't':
			return invalid(name, "is not allowed, since such a call reports its usage to no one")
		}
	case "stream_options":
		var options map[string]jsontext.Value
		if len(value) > 4096 || json.Unmarshal(value, &options) != nil {
			return invalid(name, "must be a small object")
		}
		*asksForUsage = options["include_usage"].Kind() == 't'
	case "max_tokens", "max_completion_tokens", "max_output_tokens", "n", "best_of":
		number, _ := strconv.ParseFloat(string(value), 64) // one that is out of range is infinite
		if count := int64(math.Ceil(max(min(number, maxTokens), 0))); kind != '0' {
			return invalid(name, "must be a number")
		} else if name == "n" || name == "best_of" {
			r.Answers = max(r.Answers, count)
		} else {
			r.Cap = max(r.Cap, count)
		}
	}
	return nil
}

// IsModel reports whether a name can stand in a header and a report.
func IsModel(name string) bool {
	return name != "" && len(name) <= maxModelSize && strings.TrimSpace(name) == name && !strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) })
}

// Output is the most that the call generates, with that cap for an answer if it gives none.
func (r *Request) Output(assumed int64) int64 {
	if r.API == Embeddings {
		return 0
	}
	return min(cmp.Or(r.Cap, min(assumed, maxTokens))*r.Answers, maxTokens)
}

// Body is the client's, in parts, but that it names that model and asks for usage.
func (r *Request) Body(model string) (parts [][]byte) {
	type edit struct {
		span
		text []byte
	}
	var edits []edit
	if model != r.written && r.model.to > 0 {
		quoted, _ := jsontext.AppendQuote(nil, model) // a model's name is valid UTF-8
		edits = append(edits, edit{r.model, quoted})
	}
	if r.LacksUsage && r.options.to > 0 {
		var options map[string]jsontext.Value
		if _ = json.Unmarshal(r.body[r.options.from:r.options.to], &options); options == nil {
			options = map[string]jsontext.Value{}
		}
		options["include_usage"] = jsontext.Value("true")
		text, _ := json.Marshal(options, json.Deterministic(true)) // it has been read as JSON
		edits = append(edits, edit{r.options, text})
	} else if r.LacksUsage {
		end := int64(bytes.LastIndexByte(r.body, '}'))
		edits = append(edits, edit{span{end, end}, []byte(`,"stream_options":{"include_usage":true}`)})
	}
	slices.SortFunc(edits, func(a, b edit) int { return cmp.Compare(a.from, b.from) })
	at := int64(0)
	for _, e := range edits {
		parts, at = append(parts, r.body[at:e.from], e.text), e.to
	}
	return append(parts, r.body[at:])
}

// DropBody frees the prompt, which a long stream would otherwise keep in memory.
func (r *Request) DropBody() { r.body = nil }
