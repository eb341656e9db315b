package llm

import (
	"bytes"

	"github.com/go-json-experiment/json"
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
	decoder *jsontext.Decoder
	text    tally
	media   int64
	// allowed has the tokens that are not from text. items counts messages, and prompts those of a batch.
	allowed, items, prompts int64
	toolHasModel            bool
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

func (p *prompt) tools() error {
	if p.decoder.PeekKind() != '[' {
		return p.asWritten()
	}
	return eachItem(p.decoder, func() error {
		p.allowed += tokensPerTool
		err := p.asWritten()
		if err == nil && bytes.Contains(p.scratch, []byte(`"model":`)) {
			var tool struct {
				Model jsontext.Value `json:"model"`
			}
			_ = json.Unmarshal(p.scratch, &tool, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)) // what is no object has none
			p.toolHasModel = p.toolHasModel || tool.Model.Kind() == '"'
		}
		return err
	})
}

// asWritten counts a value's JSON, without its white space.
func (p *prompt) asWritten() error {
	value, err := p.decoder.ReadValue()
	if p.scratch = p.scratch[:0]; err != nil || value.Kind() == 'n' {
		return err
	}
	p.scratch, _ = jsontext.AppendFormat(p.scratch, value, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)) // it has been read as JSON
	for rest := p.scratch; len(rest) > 0; {
		text, data, hasData := bytes.Cut(rest, []byte(dataMark))
		if p.text.addWhole(text); hasData {
			p.allowed += p.media
		}
		rest = bytes.TrimLeft(data, base64Digits)
	}
	return nil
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
	case "url", "image_url", "video_url", "audio_url", "file_url", "file_id", "file_data", "document_url", "image", "images", "image_base64", "result":
		p.allowed += p.media
	case "id", "call_id", "tool_call_id", "tool_use_id", "status", "detail", "format", "media_type", "ttl", "signature", "encrypted_content", "encrypted_index":
	default:
		p.addText(value)
	}
	return nil
}

// object leaves data until its end, since the type that says what that is may come later. Values stay valid meanwhile, as the decoder reads from memory.
func (p *prompt) object() error {
	var kind, data jsontext.Value
	err := eachMember(p.decoder, func(name string) (err error) {
		switch isText := p.decoder.PeekKind() == '"'; {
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
	switch {
	case data == nil || string(kind) == `"redacted_thinking"`:
	case string(kind) == `"text"`:
		p.addText(data)
	default:
		p.allowed += p.media
	}
	return err
}

func isCitation(kind []byte) bool {
	return bytes.Contains(kind, []byte("search_result")) || bytes.Contains(kind, []byte("citation"))
}
