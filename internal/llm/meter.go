package llm

import (
	"bytes"
	"cmp"
	"io"
	"strconv"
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
	// isFamiliar says that an event or a reply had the shape of one of the APIs.
	isFamiliar bool

	id     string
	served Tier
	// begun counts the uses of tools as a stream announces them, and listed those in a whole reply.
	begun, listed uses
	searches      int64

	secrets secretWatch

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
	// isLast says that it is an error, or has the flag with which some servers end a stream.
	isLast bool
}

// NewMeter is for one reply.
func (t *Tokenizer) NewMeter() *Meter { return &Meter{generated: tally{tokenizer: t}} }

// Result takes what was not reported from the prompt's estimate and the text that came. A failure before either used nothing.
func (m *Meter) Result(prompt int64) (u Usage, isReported bool) {
	u = m.reported.usage()
	if m.hasFailed && !m.hasText && u == (Usage{}) {
		return u, true
	}
	isReported = m.isFinal && u.Input > 0
	if u.Input == 0 {
		u.Input = prompt
	}
	if !m.isFinal {
		u.Output = max(u.Output, m.base+m.generated.total())
	}
	return u, isReported
}

// HasText reports whether any generated text was recognised.
func (m *Meter) HasText() bool { return m.hasText }

// HasFailed reports whether the provider has sent an error.
func (m *Meter) HasFailed() bool { return m.hasFailed }

// KnowsInput reports whether the provider has said how large the input is.
func (m *Meter) KnowsInput() bool { return m.reported.usage().Input > 0 }

// ID returns the id of a response of the Responses API, or "".
func (m *Meter) ID() string { return m.id }

// Bill is Result with all else that the price of that request depends on.
func (m *Meter) Bill(r *Request, prompt int64) (b Bill, isReported bool) {
	b.Usage, isReported = m.Result(prompt)
	if b.Usage == (Usage{}) {
		return b, isReported
	}
	b.Asked = r.Tier
	b.Served = m.served
	b.LongWrite = cmp.Or(
		m.reported.Creation.Long,
		m.reported.InputDetails.Writes.Long,
		m.reported.PromptDetails.Writes.Long,
	).tokens()
	b.AudioInput = m.reported.PromptDetails.Audio.tokens()
	b.AudioOutput = m.reported.CompletionDetails.Audio.tokens()
	// What a server does not break down is taken to be of the dearer kind that was asked for.
	if r.hasLongCache && b.LongWrite == 0 && !m.reported.splitsWrites() {
		b.LongWrite = b.CacheWrite
	}
	if r.hasAudioOutput && b.AudioOutput == 0 {
		b.AudioOutput = b.Output
	}
	if r.audioInput > 0 && b.AudioInput == 0 {
		b.AudioInput = r.audioInput
	}
	b.Uses = r.eachUse(func(tool string, _ int64) int64 { return m.usesOf(tool, r.API) })
	return b, isReported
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
	m.source = *bytes.NewBuffer(data)
	if m.decoder == nil {
		m.decoder = newDecoder(&m.source)
	} else {
		m.decoder.Reset(&m.source, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	}
	err := m.read(true)
	m.source = (bytes.Buffer{})
	if len(data) > keptBuffer {
		m.decoder = nil
		m.scratch = nil
	}
	switch kind := m.event.kind; {
	case m.event.isLast || kind == "message_stop" || kind == "response.completed" || kind == "response.incomplete" || kind == "response.failed":
		m.hasEnded = true
	case kind == "content_block_stop" || strings.HasSuffix(kind, "text.done") || strings.HasSuffix(kind, "arguments.done"):
		m.isEnding = true
	}
	return err == nil && m.event.hasUsage && !m.event.hasChoices && !m.hasFailed
}

func (m *Meter) read(isEvent bool) error {
	m.event = (event{})
	if m.decoder.PeekKind() != '{' {
		return errNotOneObject
	}
	d := m.decoder
	e := &m.event
	err := eachMember(d, func(name string) error {
		switch kind := d.PeekKind(); {
		case kind == 'n':
		case name == "type" && kind == '"':
			token, err := d.ReadToken()
			e.kind = token.String()
			e.isLast = e.isLast || e.kind == "error"
			m.hasFailed = m.hasFailed || e.kind == "error" || e.kind == "response.failed"
			m.isFamiliar = m.isFamiliar || e.kind == "message_start" || strings.HasPrefix(e.kind, "response.")
			return err
		case name == "error":
			m.hasFailed = true
			e.isLast = true
		case (name == "stop" || name == "done") && kind == 't':
			e.isLast = true
		case name == "usage" || name == "service_tier" || name == "tool_usage" || name == "id" && !isEvent:
			return m.readFact(name)
		case isEvent && (name == "content_block" || name == "item" && e.kind != "response.output_item.done"):
			return m.readItem(&m.begun, false)
		case kind == '{' && (name == "message" || name == "response" || name == "x_groq"):
			return eachMember(d, func(name string) error {
				if name == "output" && d.PeekKind() == '[' {
					m.listed = nil
					return eachItem(d, func() error { return m.readItem(&m.listed, false) })
				}
				return m.readFact(name)
			})
		case name == "choices" && kind == '[':
			m.isFamiliar = true
			return eachItem(d, func() error {
				e.hasChoices = true
				defer m.secrets.endPiece()
				return m.readText(name)
			})
		case !isEvent && kind == '[' && (name == "content" || name == "output"):
			return eachItem(d, func() error { return m.readItem(&m.listed, true) })
		case name == "delta" && e.kind != "response.audio.delta", !isEvent && (name == "content" || name == "output"):
			return m.readText(name)
		case isEvent:
			return m.watchForeignText(name)
		}
		return d.SkipValue()
	})
	m.secrets.endPiece()
	// A server may send a report of zeros with each chunk.
	m.served.update(Tier{e.usage.Service, e.usage.Speed, e.usage.Region})
	e.usage.Service = ""
	e.usage.Speed = ""
	e.usage.Region = ""
	if e.usage != (report{}) {
		m.reported.update(&e.usage)
		if e.kind != "message_start" {
			m.base = m.reported.usage().Output
			m.isFinal = true
			m.generated.reset()
		}
	}
	return err
}

// readFact reads a member of a reply, or of the reply that an event carries.
func (m *Meter) readFact(name string) error {
	switch name {
	case "usage":
		return m.readUsage()
	case "id", "service_tier", "tool_usage":
	default:
		return m.decoder.SkipValue()
	}
	value, err := m.decoder.ReadValue()
	switch {
	case err != nil:
	case name == "tool_usage":
		m.searches = max(m.searches, billedSearches(value))
	case value.Kind() != '"':
	case name == "id":
		m.id = textOf(value)
	case string(value[1:len(value)-1]) != m.served.Service:
		m.served.update(Tier{Service: textOf(value)})
	}
	return err
}

func (m *Meter) readUsage() error {
	value, err := m.decoder.ReadValue()
	if err == nil && value.Kind() == '{' {
		m.event.hasUsage = true
		if json.Unmarshal(
			value,
			&m.event.usage,
			jsontext.AllowDuplicateNames(true),
			jsontext.AllowInvalidUTF8(true),
		) != nil {
			m.event.usage = report{}
		}
	}
	return err
}

// readText takes the generated text from a value under a key of that name.
func (m *Meter) readText(key string) error {
	switch kind := m.decoder.PeekKind(); {
	case key == "logprobs":
	case key == "index" && kind == '0':
		value, err := m.decoder.ReadValue()
		m.secrets.answer, _ = strconv.Atoi(string(value)) // Any other number is the first answer.
		return err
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
		case "delta",
			"content",
			"text",
			"arguments",
			"partial_json",
			"refusal",
			"thinking",
			"reasoning",
			"reasoning_content",
			"transcript":
			text := unquote(&m.scratch, value)
			m.secrets.add(text)
			m.generated.add(text)
			m.hasText = true
			m.isFinal = false
			m.isEnding = false
		}
		return nil
	}
	return m.decoder.SkipValue()
}
