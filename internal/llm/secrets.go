package llm

import "bytes"

// maxWatchedAnswers is the most answers that a provider gives to one call.
const maxWatchedAnswers = 128

// secretWatch looks for secrets in generated text, which a stream cuts into many events.
type secretWatch struct {
	secrets [][]byte
	longest int
	// piece is the text of the answer being read, and answer is that answer's index.
	piece  []byte
	answer int
	// tails has the end of each answer's text so far, since the events of several answers alternate.
	tails   map[int][]byte
	isFound bool
}

// WatchFor makes the meter look for those in the text that it reads.
func (m *Meter) WatchFor(secrets []string) {
	for _, secret := range secrets {
		m.secrets.secrets = append(m.secrets.secrets, []byte(secret))
		m.secrets.longest = max(m.secrets.longest, len(secret))
	}
}

// HasSaidSecret reports whether the text has spelled one out, up to its last character.
func (m *Meter) HasSaidSecret() bool { return m.secrets.isFound }

func (w *secretWatch) add(text []byte) {
	if w.secrets != nil {
		w.piece = append(w.piece, text...)
	}
}

// endPiece joins what was added to its answer's text. The index may come after the text.
func (w *secretWatch) endPiece() {
	answer := w.answer % maxWatchedAnswers
	w.answer = 0
	if len(w.piece) == 0 {
		return
	}
	if w.tails == nil {
		w.tails = map[int][]byte{}
	}
	tail := append(w.tails[answer], w.piece...)
	for _, secret := range w.secrets {
		w.isFound = w.isFound || bytes.Contains(tail, secret)
	}
	w.tails[answer] = append(tail[:0], tail[max(len(tail)-w.longest, 0):]...)
	w.piece = emptied(w.piece)
}

// watchForeignText reads a member in which other servers' own APIs put their text. It is not metered.
func (m *Meter) watchForeignText(name string) error {
	switch kind := m.decoder.PeekKind(); {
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
