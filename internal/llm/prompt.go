package llm

import (
	"bytes"

	"github.com/go-json-experiment/json/jsontext"
)

const (
	tokensPerMessage = 3
	tokensPerTool    = 20
	// dataMark is what comes before the bytes in a data: URL.
	dataMark     = ";base64,"
	base64Digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/="
)

// promptCounter estimates the tokens of a prompt while it walks the request's JSON. It goes by the
// names of fields, so it needs no list of content types, which providers keep extending.
type promptCounter struct {
	request *Request
	decoder *jsontext.Decoder
	text    tally
	// media is the number of tokens assumed for each image, sound or file.
	media int64
	// nonText counts the tokens that do not come from text, such as allowances for media and tools.
	nonText int64
	// items counts the messages.
	items int64
	// prompts counts the prompts in a batch of completions.
	prompts int64
	scratch []byte
}

// name reads the name of the next member of an object.
func (p *promptCounter) name() (string, error) {
	token, err := p.decoder.ReadToken()
	if err != nil {
		return "", err
	}
	return token.String(), nil
}

// field counts the value of a top-level field that is part of the prompt.
func (p *promptCounter) field(name string) error {
	if p.decoder.PeekKind() != '[' {
		return p.value(name)
	}
	return eachItem(p.decoder, func() error {
		kind := p.decoder.PeekKind()
		if name == "messages" || name == "input" {
			p.items++
		} else if name == "prompt" && kind != '0' {
			p.prompts++
		}
		return p.value(name)
	})
}

// tools counts one tool definition, or an array of them.
func (p *promptCounter) tools() error {
	switch p.decoder.PeekKind() {
	case '[':
		return eachItem(p.decoder, p.tools)
	case '{':
	default:
		return p.rawJSON()
	}
	value, err := p.decoder.ReadValue()
	if err != nil {
		return err
	}
	isDeferred := p.request.noteTool(value)
	if isDeferred {
		return nil // the model reads a deferred tool only once a tool search has found it
	}
	p.nonText += tokensPerTool
	p.addJSON(value)
	return nil
}

// cacheControl reads an object that asks for prompt caching.
func (p *promptCounter) cacheControl() error {
	value, err := p.decoder.ReadValue()
	if err == nil {
		p.request.noteCache(value)
	}
	return err
}

// rawJSON counts the next value as JSON text, without its white space.
func (p *promptCounter) rawJSON() error {
	value, err := p.decoder.ReadValue()
	if err == nil && value.Kind() != 'n' {
		p.addJSON(value)
	}
	return err
}

// addJSON counts a value as compact JSON text. Base64 in a data: URL counts as media instead.
func (p *promptCounter) addJSON(value jsontext.Value) {
	// The value has already been read as JSON, so formatting it cannot fail.
	p.scratch, _ = jsontext.AppendFormat(
		p.scratch[:0],
		value,
		jsontext.AllowDuplicateNames(true),
		jsontext.AllowInvalidUTF8(true),
	)
	for rest := p.scratch; len(rest) > 0; {
		text, data, hasData := bytes.Cut(rest, []byte(dataMark))
		p.text.addWhole(text)
		if hasData {
			p.addMedia()
		}
		rest = bytes.TrimLeft(data, base64Digits)
	}
}

func (p *promptCounter) addMedia() {
	p.nonText += p.media
	p.request.HasUnseenInput = true
}

func (p *promptCounter) addText(quoted jsontext.Value) {
	p.text.addWhole(unquote(&p.scratch, quoted))
}

// value counts the next value. key is the name of the member that holds it, directly or within an
// array.
func (p *promptCounter) value(key string) error {
	switch p.decoder.PeekKind() {
	case '[':
		return eachItem(p.decoder, func() error { return p.value(key) })
	case '{':
		return p.object()
	}
	value, err := p.decoder.ReadValue()
	if value.Kind() == '0' && (key == "input" || key == "prompt") {
		p.nonText++ // a number here is the id of one token
	}
	if err != nil || value.Kind() != '"' {
		return err
	}
	switch key {
	case "url", "image_url", "video_url", "audio_url", "file_url", "file_id", "file_data",
		"document_url", "image", "images", "image_base64", "result":
		p.addMedia()
	case "encrypted_content":
		p.request.HasUnseenInput = true
	case "id", "call_id", "tool_call_id", "tool_use_id", "status", "detail", "format",
		"media_type", "ttl", "signature", "encrypted_index":
		// These are metadata, and are not counted.
	default:
		p.addText(value)
	}
	return nil
}

// object counts the next object. It counts a "data" member last, since the "type" that says what
// the data is may come after it. The saved values stay valid meanwhile, because the decoder reads
// from memory.
func (p *promptCounter) object() error {
	var kind, data jsontext.Value
	var hasModel, hasID bool
	members := 0
	err := eachMember(p.decoder, func(name string) (err error) {
		next := p.decoder.PeekKind()
		isText := next == '"'
		members++
		hasModel = hasModel || name == "model" && isText
		hasID = hasID || name == "id"
		switch {
		case (name == "tools" || name == "tool") && !isText:
			err = p.tools()
		case name == "cache_control" || name == "prompt_cache_breakpoint":
			err = p.cacheControl()
		case (name == "input_audio" || name == "audio_url" || name == "audio") && next != 'n':
			p.request.audioInput += max(p.media, 1)
			p.request.HasUnseenInput = true
			err = p.value(name)
		case name == "type":
			kind, err = p.decoder.ReadValue()
		case name == "data" && isText && data == nil:
			data, err = p.decoder.ReadValue()
		case name == "url" && isText && isCitation(kind):
			err = p.decoder.SkipValue()
		case name == "input" && !isText:
			err = p.rawJSON()
		default:
			err = p.value(name)
		}
		return err
	})
	// A message is exempt, because a response that is sent back as history may still name the model
	// that generated it.
	if hasModel && kind != nil && string(kind) != `"message"` {
		p.request.NamesOthers = true
	}
	// An item with only an id and a type refers to one that the provider has stored.
	if hasID && (members == 1 || members == 2 && kind != nil) {
		p.request.HasUnseenInput = true
	}
	switch {
	case data == nil || string(kind) == `"redacted_thinking"`:
	case string(kind) == `"text"`:
		p.addText(data)
	default:
		p.addMedia()
	}
	return err
}

func isCitation(kind []byte) bool {
	return bytes.Contains(kind, []byte("search_result")) || bytes.Contains(kind, []byte("citation"))
}
