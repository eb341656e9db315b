package llm

import "bytes"

// maxWatchedChoices is the most completions that a provider generates for one call.
const maxWatchedChoices = 128

// Watcher looks for secrets in the generated text of server-sent events while they are relayed to a
// client. It counts no tokens, and so needs no Tokenizer. It is not safe for concurrent use.
type Watcher struct{ stream Stream }

// NewWatcher returns a Watcher that looks for the given secrets in one response.
func NewWatcher(secrets []string) *Watcher {
	w := &Watcher{Stream{Meter: &Meter{}}}
	w.stream.WatchFor(secrets)
	return w
}

// Pass takes the next chunk from the provider, and returns the bytes that have been searched. It
// holds an event back until the event is complete. The result is valid until the next call, and
// must not be sent if HasLeakedSecret is true.
func (w *Watcher) Pass(chunk []byte) []byte { return w.stream.Pass(chunk) }

// End searches and returns the bytes that are still held back. Call it when the provider's stream
// has ended.
func (w *Watcher) End() []byte { return w.stream.End() }

// HasLeakedSecret reports whether the generated text so far contains the whole of a secret.
func (w *Watcher) HasLeakedSecret() bool { return w.stream.HasLeakedSecret() }

// secretWatch looks for secrets in generated text, even if a stream splits a secret across events.
type secretWatch struct {
	secrets [][]byte
	// longest is the length of the longest secret.
	longest int
	// piece is the text that the current event adds to one completion, and choice is that
	// completion's index.
	piece  []byte
	choice int
	// tails holds the end of each completion's text so far, since the events of several completions
	// are interleaved.
	tails   map[int][]byte
	isFound bool
}

// WatchFor makes the meter look for the given secrets in the generated text that it reads from now
// on.
func (m *Meter) WatchFor(secrets []string) {
	for _, secret := range secrets {
		m.secrets.secrets = append(m.secrets.secrets, []byte(secret))
		m.secrets.longest = max(m.secrets.longest, len(secret))
	}
}

// HasLeakedSecret reports whether the generated text so far contains the whole of a secret given to
// WatchFor.
func (m *Meter) HasLeakedSecret() bool { return m.secrets.isFound }

func (w *secretWatch) add(text []byte) {
	if w.secrets != nil {
		w.piece = append(w.piece, text...)
	}
}

// endPiece appends the current piece to its completion's text, and searches that text. This is
// separate from add because an event may give the completion's index after its text.
func (w *secretWatch) endPiece() {
	choice := w.choice % maxWatchedChoices
	w.choice = 0
	if len(w.piece) == 0 {
		return
	}
	if w.tails == nil {
		w.tails = map[int][]byte{}
	}
	tail := w.tails[choice]
	tail = append(tail, w.piece...)
	for _, secret := range w.secrets {
		w.isFound = w.isFound || bytes.Contains(tail, secret)
	}
	w.tails[choice] = append(tail[:0], tail[max(len(tail)-w.longest, 0):]...)
	w.piece = resetBuffer(w.piece)
}

// watchForeignText searches the JSON members in which APIs other than OpenAI's and Anthropic's put
// generated text. Such text is checked for secrets, but is not metered.
func (m *Meter) watchForeignText(name string) error {
	kind := m.decoder.PeekKind()
	switch {
	case kind == '{' && name == "token":
		return eachMember(m.decoder, m.watchForeignText)
	case kind == '"' && (name == "content" || name == "text" || name == "response" || name == "token"):
		value, err := m.decoder.ReadValue()
		if err == nil {
			m.secrets.add(unquote(&m.scratch, value))
		}
		return err
	}
	return m.decoder.SkipValue()
}
