package upstream

import (
	"bytes"
	"compress/gzip"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
)

// HiddenMark takes the place of a secret in a response body.
const HiddenMark = "(hidden)"

// redact keeps an upstream's secrets out of its response, whatever the status and whoever reads it.
// The body is never compressed afterwards. A body in a coding other than gzip is an error.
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
		body.from = &lazyGzipReader{compressed: response.Body}
		delete(response.Header, "Content-Encoding")
	default:
		return ErrBadResponse
	}
	// The stated length is dropped, since decompressing or redacting changes it. An error response
	// is read whole before it is passed on, and gets a new length then.
	if coding == "gzip" || response.StatusCode >= http.StatusBadRequest {
		response.ContentLength = -1
		delete(response.Header, "Content-Length")
	}
	body.keepsLength = response.ContentLength >= 0
	response.Body = body
	return nil
}

// dropSecretFields deletes each header field whose value contains a secret.
func dropSecretFields(header http.Header, secrets []string) {
	maps.DeleteFunc(header, func(_ string, values []string) bool {
		text := strings.Join(values, "")
		return slices.ContainsFunc(secrets, func(secret string) bool { return strings.Contains(text, secret) })
	})
}

// lazyGzipReader decompresses a body. Unlike gzip.NewReader, it reads nothing before its own first
// Read, so that the response's header is not held up.
type lazyGzipReader struct {
	compressed io.Reader
	plain      *gzip.Reader
}

func (g *lazyGzipReader) Read(into []byte) (n int, err error) {
	if g.plain == nil {
		g.plain, err = gzip.NewReader(g.compressed)
		if err != nil {
			return 0, err
		}
	}
	return g.plain.Read(into)
}

// redactedBody replaces the secrets in a body. It passes each read on at once, except for a tail
// that may be the start of a secret.
type redactedBody struct {
	io.Closer
	from     io.Reader
	response *http.Response
	secrets  []string
	// keepsLength pads HiddenMark to the length of the secret, since the body's length was stated.
	keepsLength bool

	// ready is redacted text that can be returned. held follows it, and may start a secret.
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
			end -= b.partialSecretLength(text)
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

// errIfDrained withholds the underlying body's error until all text has been returned.
func (b *redactedBody) errIfDrained() error {
	if len(b.ready) > 0 {
		return nil
	}
	return b.err
}

// hide replaces each whole secret in text with HiddenMark.
func (b *redactedBody) hide(text []byte) []byte {
	for _, secret := range b.secrets {
		if !bytes.Contains(text, []byte(secret)) {
			continue
		}
		mark := HiddenMark
		if b.keepsLength {
			mark += strings.Repeat("*", len(secret)-len(mark))
		}
		text = bytes.ReplaceAll(text, []byte(secret), []byte(mark))
	}
	return text
}

// partialSecretLength returns the length of the longest suffix of text that is a prefix of a
// secret.
func (b *redactedBody) partialSecretLength(text []byte) (longest int) {
	for _, secret := range b.secrets {
		for size := min(len(secret)-1, len(text)); size > longest; size-- {
			if string(text[len(text)-size:]) == secret[:size] {
				longest = size
			}
		}
	}
	return longest
}
