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

// prompt counts what a model would read, by the names of fields. So it knows no list of content types, which grows.
type prompt struct {
	request *Request
	decoder *jsontext.Decoder
	text    tally
	media   int64
	// allowed has the tokens that are not from text. items counts messages, and prompts those of a batch.
	allowed, items, prompts int64
	scratch                 []byte
}

func (p *prompt) name() (string, error) {
	token, err := p.decoder.ReadToken()
	if err != nil {
		return "", err
	}
	return token.String(), nil
}

func (p *prompt) field(name string) error {
	if p.decoder.PeekKind() != '[' {
		return p.value(name)
	}
	return eachItem(p.decoder, func() error {
		if kind := p.decoder.PeekKind(); name == "messages" || name == "input" {
			p.items++
		} else if name == "prompt" && kind != '0' {
			p.prompts++
		}
		return p.value(name)
	})
}

// tools reads one tool or a list of them.
func (p *prompt) tools() error {
	switch p.decoder.PeekKind() {
	case '[':
		return eachItem(p.decoder, p.tools)
	case '{':
	default:
		return p.asWritten()
	}
	value, err := p.decoder.ReadValue()
	if err != nil {
		return err
	}
	if isDeferred := p.request.noteTool(value); isDeferred {
		return nil // the model reads it only once a search has found it
	}
	p.allowed += tokensPerTool
	p.addJSON(value)
	return nil
}

func (p *prompt) cacheControl() error {
	value, err := p.decoder.ReadValue()
	if err == nil {
		p.request.noteCache(value)
	}
	return err
}

// asWritten counts a value's JSON, without its white space.
func (p *prompt) asWritten() error {
	value, err := p.decoder.ReadValue()
	if err == nil && value.Kind() != 'n' {
		p.addJSON(value)
	}
	return err
}

func (p *prompt) addJSON(value jsontext.Value) {
	p.scratch, _ = jsontext.AppendFormat(
		p.scratch[:0],
		value,
		jsontext.AllowDuplicateNames(true),
		jsontext.AllowInvalidUTF8(true),
	) // it has been read as JSON
	for rest := p.scratch; len(rest) > 0; {
		text, data, hasData := bytes.Cut(rest, []byte(dataMark))
		p.text.addWhole(text)
		if hasData {
			p.addMedia()
		}
		rest = bytes.TrimLeft(data, base64Digits)
	}
}

func (p *prompt) addMedia() {
	p.allowed += p.media
	p.request.HasUnseenInput = true
}

func (p *prompt) addText(quoted jsontext.Value) {
	p.text.addWhole(unquote(&p.scratch, quoted))
}

// value is under a key of that name, directly or in a list.
func (p *prompt) value(key string) error {
	switch p.decoder.PeekKind() {
	case '[':
		return eachItem(p.decoder, func() error { return p.value(key) })
	case '{':
		return p.object()
	}
	value, err := p.decoder.ReadValue()
	if value.Kind() == '0' && (key == "input" || key == "prompt") {
		p.allowed++ // a token's number
	}
	if err != nil || value.Kind() != '"' {
		return err
	}
	switch key {
	case "url",
		"image_url",
		"video_url",
		"audio_url",
		"file_url",
		"file_id",
		"file_data",
		"document_url",
		"image",
		"images",
		"image_base64",
		"result":
		p.addMedia()
	case "encrypted_content":
		p.request.HasUnseenInput = true
	case "id",
		"call_id",
		"tool_call_id",
		"tool_use_id",
		"status",
		"detail",
		"format",
		"media_type",
		"ttl",
		"signature",
		"encrypted_index":
	default:
		p.addText(value)
	}
	return nil
}

// object leaves data until its end, since the type that says what that is may come later. Values stay valid meanwhile, as the decoder reads from memory.
func (p *prompt) object() error {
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
			err = p.asWritten()
		default:
			err = p.value(name)
		}
		return err
	})
	// An answer that is sent back as history may still name the model that gave it.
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
