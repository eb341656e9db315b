package gateway

import (
	"errors"
	"net/http"

	"github.com/weirhq/weir/internal/base/binenc"
)

// storedFormat starts a queued request and its answer, so a change here needs a new one.
const storedFormat = 1

// upstreamField is the stored header that names the upstream which a request was accepted for.
// No client can set it, and it is not delivered.
const upstreamField = "Weir-Accepted-For"

var errStoredFormat = errors.New("it is not a request or an answer that this release can read")

// storedRequest is a job's body.
type storedRequest struct {
	method, host, path, query string
	header                    http.Header
	body                      []byte
}

// upstream is empty for an earlier release's job.
func (s *storedRequest) upstream() string { return s.header.Get(upstreamField) }

func (s *storedRequest) encode() []byte {
	b := binenc.Ints(make([]byte, 0, 256+len(s.body)), storedFormat)
	for _, text := range []string{s.method, s.host, s.path, s.query} {
		b = binenc.Text(b, text)
	}
	return binenc.Header(binenc.Text(b, s.body), s.header)
}

func decodeRequest(content []byte) (s storedRequest, err error) {
	r := binenc.NewReader(content)
	version := r.Int()
	s.method, s.host, s.path, s.query, s.body, s.header = string(
		r.Text(),
	), string(
		r.Text(),
	), string(
		r.Text(),
	), string(
		r.Text(),
	), r.Text(), r.Header()
	if r.Failed() || version != storedFormat {
		return storedRequest{}, errStoredFormat
	}
	return s, nil
}

// storedAnswer is a job's answer.
type storedAnswer struct {
	status int
	header http.Header
	body   []byte
	// omitted says why there is no body, or is empty.
	omitted string
}

func (s *storedAnswer) encode() []byte {
	return binenc.Header(
		binenc.Text(binenc.Text(binenc.Ints(nil, storedFormat, int64(s.status)), s.omitted), s.body),
		s.header,
	)
}

func decodeAnswer(content []byte) (s storedAnswer, err error) {
	r := binenc.NewReader(content)
	version := r.Int()
	s.status, s.omitted, s.body, s.header = int(r.Int()), string(r.Text()), r.Text(), r.Header()
	if r.Failed() || version != storedFormat {
		return storedAnswer{}, errStoredFormat
	}
	return s, nil
}
