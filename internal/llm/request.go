package llm

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"unicode"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/weirhq/weir/internal/base/httperr"
)

// Defaults and bounds of a request.
const (
	MaxBody       = 32 << 20
	DefaultOutput = 1024
	DefaultMedia  = 1000
	// MaxOutput is taken as the longest answer of a model of which no more is known.
	MaxOutput    = 128 << 10
	maxModelSize = 200
)

// Request is what a call's body says of its cost.
type Request struct {
	API   API
	Model string
	// Prompt is an estimate, in tokens.
	Prompt int64
	// Cap is the most tokens of one answer, or 0 if none is given. Answers is how many are asked for.
	Cap, Answers int64
	// CapBinds says that a server of this API will keep to Cap. It would ignore a cap that is
	// only in another API's field.
	CapBinds bool
	Stream   bool
	// LacksUsage says that the stream would carry none, unless that is asked for.
	LacksUsage bool
	// Continues is the id of the response whose history the provider puts before the prompt.
	Continues string
	// HasUnseenInput says that the provider will read something else whose size the body does
	// not show, such as a file or a stored conversation.
	HasUnseenInput bool
	// RunsTools says that the provider may run tools, whose results add to the input as it answers.
	RunsTools bool
	Extras

	body []byte
	// written is the model in the body, which a path may overrule.
	written        string
	model, options span
	caps           []capField
}

// span is a value's place in the body. It is zero for one that is absent.
type span struct{ from, to int64 }

// invalid never quotes the request.
func invalid(param, problem string) error {
	return httperr.Problem{
		Status: http.StatusBadRequest,
		Param:  param,
		Detail: cmp.Or(param, "The body") + " " + problem + ".",
	}
}

func knownKeys() [27]string {
	return [...]string{
		"model",
		"models",
		"fallbacks",
		"stream",
		"stream_options",
		"background",
		"max_tokens",
		"max_completion_tokens",
		"max_output_tokens",
		"n",
		"best_of",
		"messages",
		"input",
		"prompt",
		"suffix",
		"system",
		"instructions",
		"tools",
		"functions",
		"response_format",
		"n_predict",
		"n_cmpl",
		"service_tier",
		"speed",
		"inference_geo",
		"max_tool_calls",
		"previous_response_id",
	}
}

func newDecoder(r io.Reader) *jsontext.Decoder {
	return jsontext.NewDecoder(r, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
}

// Parse counts media tokens for each image, sound or file. Its error is a httperr.Problem.
func (t *Tokenizer) Parse(api API, body []byte, media int64) (*Request, error) {
	r := &Request{API: api, Answers: 1, body: body}
	p := prompt{decoder: newDecoder(bytes.NewBuffer(body)), text: tally{tokenizer: t}, media: media, request: r}
	err := r.read(&p)
	if errors.As(err, new(httperr.Problem)) {
		return nil, err
	}
	if err != nil {
		return nil, invalid(
			"",
			fmt.Sprint("is not one JSON object: it goes wrong after byte ", p.decoder.InputOffset()),
		)
	}
	r.written = r.Model
	r.Prompt = p.text.total() + p.allowed
	r.settleCap()
	if api == Completions {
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
	known := knownKeys()
	seen := uint32(0)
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
		}
		if i >= 0 {
			seen |= 1 << i
		}
		if p.decoder.PeekKind() != 'n' {
			r.noteField(name)
		}
		switch name {
		case "messages", "input", "prompt", "suffix", "system", "instructions":
			err = p.field(name)
		case "tools", "functions":
			err = p.tools()
		case "response_format", "text", "output_config":
			err = p.asWritten()
		case "cache_control", "prompt_cache_options":
			err = p.cacheControl()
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
	at := span{d.InputOffset() - int64(len(value)), d.InputOffset()}
	kind := value.Kind()
	if name == "stream_options" {
		r.options = at
	}
	if isCapField(name) {
		return r.readCap(name, value, at)
	}
	if kind == 'n' {
		return nil
	}
	switch name {
	case "previous_response_id":
		r.Continues = textOf(value)
	case "service_tier":
		r.Tier.Service = textOf(value)
	case "speed":
		r.Tier.Speed = textOf(value)
	case "inference_geo":
		r.Tier.Region = textOf(value)
	case "modalities":
		r.noteModalities(value)
	case "max_tool_calls":
		r.maxToolCalls, _ = countOf(value)
	case "model":
		r.model = at
		if len(value) > 6*maxModelSize || json.Unmarshal(value, &r.Model) != nil || !IsModel(r.Model) {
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
	case "n", "best_of", "n_cmpl":
		count, isNumber := countOf(value)
		if !isNumber {
			return invalid(name, "must be a number")
		}
		r.Answers = max(r.Answers, count)
	}
	return nil
}

// IsModel reports whether a name can stand in a header and a report.
func IsModel(name string) bool {
	return name != "" && len(name) <= maxModelSize && strings.TrimSpace(name) == name &&
		!strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) })
}

// Output is the most that the call generates, with that cap for an answer if it gives none.
func (r *Request) Output(assumed int64) int64 {
	switch {
	case r.API == Embeddings:
		return 0
	case r.API == Compact:
		// It takes no cap, but a summary is no longer than what it sums up.
		assumed = max(assumed, min(r.Prompt, MaxOutput))
	case r.CapBinds || r.Cap > 0:
		assumed = r.Cap
	}
	return min(min(assumed, maxTokens)*r.Answers, maxTokens)
}
