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

// Meter measures the usage of one response, from its JSON body or from the JSON of its events. It
// prefers the usage that the provider reports, and otherwise counts the generated text. It is not
// safe for concurrent use.
type Meter struct {
	// reported merges all usage reports so far.
	reported usageReport
	// base is the number of output tokens in the last usage report.
	base int64
	// generated counts the text that has arrived since the last usage report.
	generated tally
	// isFinal is true if usage has been reported and no text has arrived since.
	isFinal   bool
	hasFailed bool
	hasText   bool
	// isEnding is true if the model has stopped generating, at least for now.
	isEnding bool
	// hasEnded is true once the stream's last event has arrived.
	hasEnded bool
	// isKnownFormat is true if an event or the body had the shape of one of the known APIs.
	isKnownFormat bool

	id     string
	served Tier
	// begun counts the tool uses whose start a stream has announced. listed counts the tool uses in
	// the output of a complete response.
	begun, listed uses
	// searches is the number of web searches that the response's tool_usage reports.
	searches int64

	secrets secretWatch

	decoder *jsontext.Decoder
	source  bytes.Buffer
	scratch []byte
	event   event
}

// event is what has been learned from the event, or the response body, that is being read.
type event struct {
	kind       string
	usage      usageReport
	hasUsage   bool
	hasChoices bool
	// isLast is true if the event is an error, or has the flag with which some servers end a
	// stream.
	isLast bool
}

// NewMeter returns a Meter for one response.
func (t *Tokenizer) NewMeter() *Meter { return &Meter{generated: tally{tokenizer: t}} }

// Result returns the usage so far, and whether the provider reported all of it. Input that was not
// reported is taken from prompt, the request's estimate, and output from the text that has arrived.
// A call that failed before any usage or text arrived has used nothing.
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

// HasText reports whether the response has had any generated text.
func (m *Meter) HasText() bool { return m.hasText }

// HasFailed reports whether the provider has sent an error.
func (m *Meter) HasFailed() bool { return m.hasFailed }

// KnowsInput reports whether the provider has reported the number of input tokens.
func (m *Meter) KnowsInput() bool { return m.reported.usage().Input > 0 }

// ID returns the id that the provider gave the response, or "" if none has been read. The Responses
// API uses it to continue a conversation.
func (m *Meter) ID() string { return m.id }

// Bill is like Result, but adds everything else that the price of the request r depends on.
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
	// If the server gives no breakdown, assume the more expensive kind of token that was requested.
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

// ReadReply meters a response body that is not a stream, and reports whether it was a complete JSON
// object. It blocks on r, does not keep the body in memory, and may stop before the end of r.
func (m *Meter) ReadReply(r io.Reader) (isWhole bool) {
	m.decoder = newDecoder(r)
	return m.read(false) == nil
}

// readEvent meters the data of one server-sent event, and reports whether the event carries only
// usage.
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
	m.source = bytes.Buffer{}
	if len(data) > keptBuffer {
		m.decoder = nil
		m.scratch = nil
	}
	kind := m.event.kind
	switch {
	case m.event.isLast || isLastEventKind(kind):
		m.hasEnded = true
	case kind == "content_block_stop" || strings.HasSuffix(kind, "text.done") ||
		strings.HasSuffix(kind, "arguments.done"):
		m.isEnding = true
	}
	return err == nil && m.event.hasUsage && !m.event.hasChoices && !m.hasFailed
}

// isLastEventKind reports whether an event of the given type ends a stream.
func isLastEventKind(kind string) bool {
	switch kind {
	case "message_stop", "response.completed", "response.incomplete", "response.failed":
		return true
	}
	return false
}

// read meters one JSON object from m.decoder, which is either an event's data or a whole response
// body.
func (m *Meter) read(isEvent bool) error {
	m.event = event{}
	if m.decoder.PeekKind() != '{' {
		return errNotOneObject
	}
	d := m.decoder
	e := &m.event
	err := eachMember(d, func(name string) error {
		kind := d.PeekKind()
		switch {
		case kind == 'n':
		case name == "type" && kind == '"':
			token, err := d.ReadToken()
			e.kind = token.String()
			e.isLast = e.isLast || e.kind == "error"
			m.hasFailed = m.hasFailed || e.kind == "error" || e.kind == "response.failed"
			m.isKnownFormat = m.isKnownFormat || e.kind == "message_start" || strings.HasPrefix(e.kind, "response.")
			return err
		case name == "error":
			m.hasFailed = true
			e.isLast = true
		case (name == "stop" || name == "done") && kind == 't':
			e.isLast = true
		case name == "usage" || name == "service_tier" || name == "tool_usage" || name == "id" && !isEvent:
			return m.readMetadata(name)
		case isEvent && (name == "content_block" || name == "item" && e.kind != "response.output_item.done"):
			return m.readItem(&m.begun, false)
		case kind == '{' && (name == "message" || name == "response" || name == "x_groq"):
			return eachMember(d, func(name string) error {
				if name == "output" && d.PeekKind() == '[' {
					m.listed = nil
					return eachItem(d, func() error { return m.readItem(&m.listed, false) })
				}
				return m.readMetadata(name)
			})
		case name == "choices" && kind == '[':
			m.isKnownFormat = true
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
	m.served.update(Tier{e.usage.Service, e.usage.Speed, e.usage.Region})
	e.usage.Service = ""
	e.usage.Speed = ""
	e.usage.Region = ""
	// A report of all zeros is ignored, since some servers send one with each chunk.
	if e.usage != (usageReport{}) {
		m.reported.update(&e.usage)
		if e.kind != "message_start" {
			m.base = m.reported.usage().Output
			m.isFinal = true
			m.generated.reset()
		}
	}
	return err
}

// readMetadata reads one member of a response object, which may be nested in an event. It records
// usage, the id, the tier and tool usage, and skips any other member.
func (m *Meter) readMetadata(name string) error {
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

// readUsage reads a usage object into m.event. One of an unexpected shape counts as empty.
func (m *Meter) readUsage() error {
	value, err := m.decoder.ReadValue()
	if err == nil && value.Kind() == '{' {
		m.event.hasUsage = true
		lenient := [...]json.Options{jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)}
		if json.Unmarshal(value, &m.event.usage, lenient[:]...) != nil {
			m.event.usage = usageReport{}
		}
	}
	return err
}

// readText walks the next value, and counts the generated text in it. key is the name of the member
// that holds the value.
func (m *Meter) readText(key string) error {
	kind := m.decoder.PeekKind()
	switch {
	case key == "logprobs":
	case key == "index" && kind == '0':
		value, err := m.decoder.ReadValue()
		m.secrets.choice, _ = strconv.Atoi(string(value)) // an index that is no integer counts as 0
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
		case "delta", "content", "text", "arguments", "partial_json", "refusal",
			"thinking", "reasoning", "reasoning_content", "transcript":
			text := unquote(&m.scratch, value)
			m.secrets.add(text)
			if m.generated.tokenizer != nil { // A Watcher's meter has no tokenizer.
				m.generated.add(text)
			}
			m.hasText = true
			m.isFinal = false
			m.isEnding = false
		}
		return nil
	}
	return m.decoder.SkipValue()
}
