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

// These are the defaults and bounds of a request.
const (
	// MaxBody is the size of the largest request body, in bytes.
	MaxBody = 32 << 20
	// DefaultOutput is the default number of output tokens assumed for a request without a cap.
	DefaultOutput = 1024
	// DefaultMedia is the default number of tokens assumed for each image, sound or file.
	DefaultMedia = 1000
	// MaxOutput is the most output tokens assumed for a model whose maximum is not configured.
	MaxOutput    = 128 << 10
	maxModelSize = 200
)

// Request is what the body of a call shows about its cost. Tokenizer.Parse creates it. It may be
// read concurrently, as long as nothing changes it or calls DropBody.
type Request struct {
	API   API
	Model string
	// Prompt is the estimated number of input tokens.
	Prompt int64
	// Cap is the most tokens that one completion may have, or 0 if the request gives no cap.
	Cap int64
	// Answers is the number of completions that the request asks for.
	Answers int64
	// CapBinds is true if a server of this API will obey Cap. It would ignore a cap that appears
	// only in another API's field.
	CapBinds bool
	// Stream is true if the client asks for server-sent events.
	Stream bool
	// LacksUsage is true if the stream would carry no usage report unless the gateway asks for one.
	LacksUsage bool
	// Continues is the id of an earlier response whose history the provider puts before the prompt,
	// or is empty.
	Continues string
	// HasUnseenInput is true if the provider will read input whose size the body does not show,
	// such as a file or a stored conversation.
	HasUnseenInput bool
	// RunsTools is true if the provider may run tools itself, whose results add to the input during
	// the call.
	RunsTools bool
	Extras

	body []byte
	// bodyModel is the model that the body names. Model differs from it if the path has overridden
	// it.
	bodyModel string
	// model and options locate the values of "model" and "stream_options" in the body.
	model, options span
	caps           []capField
}

// span is the byte range of a value in the body. It is zero if the value is absent.
type span struct{ from, to int64 }

// invalid returns a 400 error about a parameter, or about the whole body if param is empty. The
// problem must never quote the request.
func invalid(param, problem string) error {
	return httperr.Problem{
		Status: http.StatusBadRequest,
		Param:  param,
		Detail: cmp.Or(param, "The body") + " " + problem + ".",
	}
}

// knownKeys returns the top-level fields that affect metering, which must not be repeated or
// spelled in another case. Request.read tracks them in 32 bits.
func knownKeys() [27]string {
	return [...]string{
		"model", "models", "fallbacks", "stream", "stream_options", "background",
		"max_tokens", "max_completion_tokens", "max_output_tokens", "n", "best_of",
		"messages", "input", "prompt", "suffix", "system", "instructions",
		"tools", "functions", "response_format", "n_predict", "n_cmpl",
		"service_tier", "speed", "inference_geo", "max_tool_calls", "previous_response_id",
	}
}

// newDecoder returns a decoder that is as lenient as the providers' servers about duplicate names
// and invalid UTF-8.
func newDecoder(r io.Reader) *jsontext.Decoder {
	return jsontext.NewDecoder(r, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
}

// Parse reads the body of a call and estimates its prompt, with media tokens for each image, sound
// or file. The Request keeps a reference to body. Any error is an httperr.Problem with status 400.
func (t *Tokenizer) Parse(api API, body []byte, media int64) (*Request, error) {
	r := &Request{API: api, Answers: 1, body: body}
	p := promptCounter{decoder: newDecoder(bytes.NewBuffer(body)), text: tally{tokenizer: t}, media: media, request: r}
	err := r.read(&p)
	if errors.As(err, new(httperr.Problem)) {
		return nil, err
	}
	if err != nil {
		problem := fmt.Sprint("is not one JSON object: it goes wrong after byte ", p.decoder.InputOffset())
		return nil, invalid("", problem)
	}
	r.bodyModel = r.Model
	r.Prompt = p.text.total() + p.nonText
	r.resolveCap()
	if api == Completions {
		r.Answers = min(r.Answers*max(p.prompts, 1), maxTokens)
	} else if api != Embeddings {
		r.Prompt += tokensPerMessage * (max(p.items, 1) + 1)
	}
	return r, nil
}

var errNotOneObject = errors.New("not one object")

// read walks the body's top-level object, and passes each field to the code that handles it.
func (r *Request) read(p *promptCounter) error {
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
		// Servers differ in which of two duplicate keys they use, and in whether letter case
		// matters. Such a request is refused, since the server might not read what was metered.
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
			err = p.rawJSON()
		case "cache_control", "prompt_cache_options":
			err = p.cacheControl()
		default:
			err = r.readSetting(name, p.decoder, &asksForUsage)
		}
		if err != nil {
			return err
		}
	}
	if _, err := p.decoder.ReadToken(); err != nil {
		return err
	}
	// A truncated value after the object gives an error that wraps another, so only io.EOF itself
	// shows that the body has ended.
	if _, err := p.decoder.ReadToken(); err != io.EOF { //nolint:errorlint // see above
		return errNotOneObject
	}
	r.LacksUsage = r.Stream && !asksForUsage && (r.API == Chat || r.API == Completions)
	return nil
}

// readSetting reads the value of a top-level field that is not part of the prompt. It sets
// *asksForUsage if the client has asked for a usage report.
func (r *Request) readSetting(name string, d *jsontext.Decoder, asksForUsage *bool) error {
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

// IsModel reports whether name is acceptable as a model's name: short, printable and without
// surrounding space, so that it can appear in a header and in a report.
func IsModel(name string) bool {
	return name != "" && len(name) <= maxModelSize && strings.TrimSpace(name) == name &&
		!strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) })
}

// Output returns the most output tokens that the call can generate, over all its completions.
// assumed is the length of one completion if the request has no cap.
func (r *Request) Output(assumed int64) int64 {
	switch {
	case r.API == Embeddings:
		return 0
	case r.API == Compact:
		// A compaction accepts no cap, but a summary is no longer than the text that it summarizes.
		assumed = max(assumed, min(r.Prompt, MaxOutput))
	case r.CapBinds || r.Cap > 0:
		assumed = r.Cap
	}
	return min(min(assumed, maxTokens)*r.Answers, maxTokens)
}
