package queueing

import (
	"errors"
	"net/http"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/limit/httpattrs"
	"github.com/weirhq/weir/internal/limit/policy"
)

// storedFormat is the version that starts a stored request and a stored response. Any change to
// their encoding needs a new version.
const storedFormat = 1

// acceptedForHeader is the stored header that names the upstream which a request was accepted for.
// No client can set it, and it is not delivered.
const acceptedForHeader = "Weir-Accepted-For"

var errStoredFormat = errors.New("it is not a request or a response that this release can read")

// storedRequest is a queued request, which is stored as its job's body.
type storedRequest struct {
	method, host, path, query string
	header                    http.Header
	body                      []byte
}

// acceptedFor returns the name of the upstream that the request was accepted for. Jobs of earlier
// releases have none.
func (s *storedRequest) acceptedFor() string { return s.header.Get(acceptedForHeader) }

// target returns the method, host and path, by which routes are matched.
func (s *storedRequest) target() policy.Target {
	return policy.Target{Method: s.method, Host: httpattrs.HostName(s.host), Path: s.path}
}

func (s *storedRequest) encode() []byte {
	b := binenc.Ints(make([]byte, 0, 256+len(s.body)), storedFormat)
	for _, text := range []string{s.method, s.host, s.path, s.query} {
		b = binenc.Text(b, text)
	}
	b = binenc.Text(b, s.body)
	return binenc.Header(b, s.header)
}

func decodeRequest(content []byte) (s storedRequest, err error) {
	r := binenc.NewReader(content)
	version := r.Int()
	s.method = string(r.Text())
	s.host = string(r.Text())
	s.path = string(r.Text())
	s.query = string(r.Text())
	s.body = r.Text()
	s.header = r.Header()
	if r.Failed() || version != storedFormat {
		return storedRequest{}, errStoredFormat
	}
	return s, nil
}

// storedResponse is the upstream's response to a job, which is kept for the caller to poll.
type storedResponse struct {
	status int
	header http.Header
	body   []byte
	// omitted says why the body was not kept, and is empty if it was.
	omitted string
}

func (s *storedResponse) encode() []byte {
	b := binenc.Ints(nil, storedFormat, int64(s.status))
	b = binenc.Text(b, s.omitted)
	b = binenc.Text(b, s.body)
	return binenc.Header(b, s.header)
}

func decodeResponse(content []byte) (s storedResponse, err error) {
	r := binenc.NewReader(content)
	version := r.Int()
	s.status = int(r.Int())
	s.omitted = string(r.Text())
	s.body = r.Text()
	s.header = r.Header()
	if r.Failed() || version != storedFormat {
		return storedResponse{}, errStoredFormat
	}
	return s, nil
}
