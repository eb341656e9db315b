package gateway

import (
	"bytes"
	"compress/gzip"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/llm"
)

const hiddenMark = "(hidden)"

// redact keeps an upstream's secrets out of its answer, whatever the status and whoever reads it.
// The body is then never compressed. One in a coding that cannot be read is an error.
//
// Only a whole secret is hidden. If a part were, a caller could have a model repeat guesses, and
// learn the secret a character at a time.
func redact(response *http.Response, secrets []string) error {
	dropSecretFields(response.Header, secrets)
	if response.Body == http.NoBody || response.StatusCode == http.StatusSwitchingProtocols {
		return nil
	}
	body := &redactedBody{response: response, from: response.Body, Closer: response.Body, secrets: secrets}
	coding := strings.ToLower(strings.Join(response.Header["Content-Encoding"], ","))
	switch coding {
	case "", "identity":
	case "gzip":
		body.from = &gunzipping{compressed: response.Body}
		delete(response.Header, "Content-Encoding")
	default:
		return errBadAnswer
	}
	// An error is read whole before it is passed on, and so gets its length back.
	if coding == "gzip" || response.StatusCode >= http.StatusBadRequest {
		response.ContentLength = -1
		delete(response.Header, "Content-Length")
	}
	body.keepsLength = response.ContentLength >= 0
	response.Body = body
	return nil
}

func dropSecretFields(header http.Header, secrets []string) {
	maps.DeleteFunc(header, func(_ string, values []string) bool {
		text := strings.Join(values, "")
		return slices.ContainsFunc(secrets, func(secret string) bool { return strings.Contains(text, secret) })
	})
}

// gunzipping reads nothing before its own first read, so that an answer's header is not held up.
type gunzipping struct {
	compressed io.Reader
	plain      *gzip.Reader
}

func (g *gunzipping) Read(into []byte) (n int, err error) {
	if g.plain == nil {
		g.plain, err = gzip.NewReader(g.compressed)
		if err != nil {
			return 0, err
		}
	}
	return g.plain.Read(into)
}

// redactedBody passes each read on at once, but for an end that may be the start of a secret.
type redactedBody struct {
	io.Closer
	from     io.Reader
	response *http.Response
	secrets  []string
	// keepsLength pads the mark to the length of what it hides, since the body's length was stated.
	keepsLength bool

	// ready can be given out, and held comes after it.
	ready, held []byte
	err         error
}

func (b *redactedBody) Read(into []byte) (int, error) {
	for len(b.ready) == 0 && b.err == nil && len(into) > 0 {
		var n int
		n, b.err = b.from.Read(into)
		text := into[:n]
		if len(b.held) > 0 {
			text = slices.Concat(b.held, text)
		}
		text = b.hide(text)
		end := len(text)
		if b.err == nil {
			end -= b.openEnd(text)
		} else {
			dropSecretFields(b.response.Trailer, b.secrets)
		}
		b.held = slices.Clone(text[end:])
		// The text may lie in the caller's buffer, so what does not fit there is copied.
		n = copy(into, text[:end])
		b.ready = slices.Clone(text[n:end])
		if n > 0 {
			return n, b.errIfDrained()
		}
	}
	n := copy(into, b.ready)
	b.ready = b.ready[n:]
	return n, b.errIfDrained()
}

func (b *redactedBody) errIfDrained() error {
	if len(b.ready) > 0 {
		return nil
	}
	return b.err
}

func (b *redactedBody) hide(text []byte) []byte {
	for _, secret := range b.secrets {
		if !bytes.Contains(text, []byte(secret)) {
			continue
		}
		mark := hiddenMark
		if b.keepsLength {
			mark += strings.Repeat("*", len(secret)-len(mark))
		}
		text = bytes.ReplaceAll(text, []byte(secret), []byte(mark))
	}
	return text
}

// openEnd is the length of the longest end of the text with which a secret starts.
func (b *redactedBody) openEnd(text []byte) (longest int) {
	for _, secret := range b.secrets {
		for size := min(len(secret)-1, len(text)); size > longest; size-- {
			if string(text[len(text)-size:]) == secret[:size] {
				longest = size
			}
		}
	}
	return longest
}

// watchedStream is an event stream that no meter reads. It fails before the event with which its
// text would have spelled out a secret.
type watchedStream struct {
	io.ReadCloser
	stream *llm.Stream
	ready  []byte
	err    error
}

// watchStream makes a response a watchedStream if it is an event stream.
func watchStream(response *http.Response, tokenizer *llm.Tokenizer, secrets []string) {
	if strings.HasPrefix(strings.ToLower(response.Header.Get("Content-Type")), "text/event-stream") {
		stream := tokenizer.NewStream(false)
		stream.WatchFor(secrets)
		response.Body = &watchedStream{ReadCloser: response.Body, stream: stream}
	}
}

func (w *watchedStream) Read(into []byte) (int, error) {
	for len(w.ready) == 0 && w.err == nil && len(into) > 0 {
		var n int
		n, w.err = w.ReadCloser.Read(into)
		w.ready = slices.Clone(w.stream.Pass(into[:n]))
		if w.err != nil {
			w.ready = append(w.ready, w.stream.End()...)
		}
		if w.stream.HasSaidSecret() {
			w.ready = nil
			w.err = errBadAnswer
		}
	}
	if len(w.ready) == 0 {
		return 0, w.err
	}
	n := copy(into, w.ready)
	w.ready = w.ready[n:]
	return n, nil
}
