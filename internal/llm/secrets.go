package llm

import "bytes"

// secretWatch looks for secrets in generated text, which a stream cuts into many events.
type secretWatch struct {
	secrets [][]byte
	longest int
	// tail is the end of the text so far.
	tail    []byte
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
	if w.secrets == nil {
		return
	}
	w.tail = append(w.tail, text...)
	for _, secret := range w.secrets {
		w.isFound = w.isFound || bytes.Contains(w.tail, secret)
	}
	w.tail = append(w.tail[:0], w.tail[max(len(w.tail)-w.longest, 0):]...)
}
