package llm

import (
	"bytes"
	"io"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// Meter finds what a reply has used, in its JSON or in that of its events.
type Meter struct {
	reported report
	// base is the output that has been reported, and generated the text since then.
	base      int64
	generated tally
	// isFinal says that no text has come since the last report of output.
	isFinal, hasFailed, hasText bool
	// isEnding says that the model has stopped, for now, and hasEnded that the last event has come.
	isEnding, hasEnded bool

	decoder *jsontext.Decoder
	source  bytes.Buffer
	scratch []byte
	event   event
}

// event is what is known of the one being read.
type event struct {
	kind       string
	usage      report
	hasUsage   bool
	hasChoices bool
}

// NewMeter is for one reply.
func (t *Tokenizer) NewMeter() *Meter { return &Meter{generated: tally{tokenizer: t}} }

// Result takes what was not reported from the prompt's estimate and the text that came. A failure before either used nothing.
func (m *Meter) Result(prompt int64) (u Usage, isReported bool) {
	u = m.reported.usage()
	if m.hasFailed && !m.hasText && u == (Usage{}) {
		return u, true
	}
	if isReported = m.isFinal && u.Input > 0; u.Input == 0 {
		u.Input = prompt
	}
	if !m.isFinal {
		u.Output = max(u.Output, m.base+m.generated.total())
	}
	return u, isReported
}

// ReadReply takes one that is no stream. It keeps none of it in memory, and may stop before its end.
func (m *Meter) ReadReply(r io.Reader) (isWhole bool) {
	m.decoder = newDecoder(r)
	return m.read(false) == nil
}

// readEvent reports whether the event has nothing but usage.
func (m *Meter) readEvent(data []byte) (isOnlyUsage bool) {
	if bytes.HasPrefix(data, []byte("[DONE]")) {
		m.hasEnded = true
		return false
	}
	if m.source = *bytes.NewBuffer(data); m.decoder == nil {
		m.decoder = newDecoder(&m.source)
	} else {
		m.decoder.Reset(&m.source, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	}
	err := m.read(true)
	if m.source = (bytes.Buffer{}); len(data) > keptBuffer {
		m.decoder, m.scratch = nil, nil
	}
	switch kind := m.event.kind; {
	case kind == "message_stop" || kind == "response.completed" || kind == "response.incomplete" || kind == "response.failed":
		m.hasEnded = true
	case kind == "content_block_stop" || strings.HasSuffix(kind, "text.done") || strings.HasSuffix(kind, "arguments.done"):
		m.isEnding = true
	}
	return err == nil && m.event.hasUsage && !m.event.hasChoices && !m.hasFailed
}

func (m *Meter) read(isEvent bool) error {
	if m.event = (event{}); m.decoder.PeekKind() != '{' {
		return errNotOneObject
	}
	d, e := m.decoder, &m.event
	err := eachMember(d, func(name string) error {
		switch kind := d.PeekKind(); {
		case kind == 'n':
		case name == "type" && kind == '"':
			token, err := d.ReadToken()
			e.kind = token.String()
			m.hasFailed = m.hasFailed || e.kind == "error" || e.kind == "response.failed"
			return err
		case name == "error":
			m.hasFailed = true
		case name == "usage":
			return m.readUsage()
		case kind == '{' && (name == "message" || name == "response" || name == "x_groq"):
			return eachMember(d, func(name string) error {
				if name == "usage" {
					return m.readUsage()
				}
				return d.SkipValue()
			})
		case name == "choices" && kind == '[':
			return eachItem(d, func() error { e.hasChoices = true; return m.readText(name) })
		case name == "delta" && e.kind != "response.audio.delta", !isEvent && (name == "content" || name == "output"):
			return m.readText(name)
		}
		return d.SkipValue()
	})
	// A server may send a report of zeros with each chunk.
	if e.usage != (report{}) {
		if m.reported.update(&e.usage); e.kind != "message_start" {
			m.base, m.isFinal = m.reported.usage().Output, true
			m.generated.reset()
		}
	}
	return err
}

func (m *Meter) readUsage() error {
	value, err := m.decoder.ReadValue()
	if err == nil && value.Kind() == '{' {
		if m.event.hasUsage = true; json.Unmarshal(value, &m.event.usage, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)) != nil {
			m.event.usage = report{}
		}
	}
	return err
}

// readText takes the generated text from a value under a key of that name.
func (m *Meter) readText(key string) error {
	switch kind := m.decoder.PeekKind(); {
	case key == "logprobs":
	case kind == '[':
		return eachItem(m.decoder, func() error { return m.readText(key) })
	case kind == '{':
		return eachMember(m.decoder, m.readText)
	case kind == '"':
		value, err := m.decoder.ReadValue()
		if err != nil || len(value) == len(`""`) {
			return err
		}
		switch key {
		case "finish_reason":
			m.isEnding = true
		case "delta", "content", "text", "arguments", "partial_json", "refusal", "thinking", "reasoning", "reasoning_content", "transcript":
			m.generated.add(unquote(&m.scratch, value))
			m.hasText, m.isFinal, m.isEnding = true, false, false
		}
		return nil
	}
	return m.decoder.SkipValue()
}
