package rfc9111

import (
	"bytes"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// NewResponse returns a response with a body that is already in memory. It keeps header, and sets
// Content-Length in it if the status allows a body.
func NewResponse(status int, header http.Header, body []byte) *http.Response {
	if status != http.StatusNoContent && status != http.StatusNotModified {
		header["Content-Length"] = []string{strconv.Itoa(len(body))}
	}
	return &http.Response{
		StatusCode:    status,
		Header:        header,
		Body:          io.NopCloser(bytes.NewReader(body)),
		ContentLength: int64(len(body)),
	}
}

// Respond builds a response from the entry. It honours the conditions and any single range in the
// request's header, so the status may be 304 or 206, for example. request may be nil.
func (e *Entry) Respond(request http.Header) *http.Response {
	if e.Status != http.StatusOK ||
		request["If-None-Match"] == nil && request["If-Modified-Since"] == nil && request["Range"] == nil {
		return NewResponse(e.Status, e.Header.Clone(), e.Body)
	}
	w := &recorder{header: e.Header.Clone()}
	if w.header["Content-Type"] == nil {
		w.header["Content-Type"] = nil // an explicit nil keeps ServeContent from guessing a type
	}
	// A request for several ranges gets the whole body, since many small ranges would be costly.
	if strings.Contains(request.Get("Range"), ",") {
		request = request.Clone()
		delete(request, "Range")
	}
	modified, _ := http.ParseTime(e.Header.Get("Last-Modified")) // ServeContent ignores the zero time
	http.ServeContent(w, &http.Request{Method: http.MethodGet, Header: request}, "", modified, bytes.NewReader(e.Body))
	if w.status == http.StatusNotModified {
		delete(w.header, "Content-Length")
	}
	return NewResponse(w.status, w.header, w.Bytes())
}

// recorder is an http.ResponseWriter that captures what http.ServeContent writes.
type recorder struct {
	bytes.Buffer
	status int
	header http.Header
}

func (r *recorder) Header() http.Header    { return r.header }
func (r *recorder) WriteHeader(status int) { r.status = status }

func wholeSeconds(d time.Duration) string { return strconv.FormatInt(int64(max(d, 0)/time.Second), 10) }

// SetAge sets a response's Age header, in whole seconds.
func SetAge(header http.Header, age time.Duration) { header["Age"] = []string{wholeSeconds(age)} }

// hopByHopHeaders apply to a single connection even if the Connection header does not name them.
var hopByHopHeaders = []string{
	"Connection", "Keep-Alive", "Proxy-Authenticate", "Proxy-Authentication-Info", "Proxy-Authorization",
	"Proxy-Connection", "Te", "Transfer-Encoding", "Upgrade",
}

// DropHopByHop removes the headers that apply to a single connection, including any that Connection
// names.
func DropHopByHop(header http.Header) {
	for name := range strings.SplitSeq(strings.Join(header["Connection"], ","), ",") {
		header.Del(strings.TrimSpace(name))
	}
	for _, name := range hopByHopHeaders {
		delete(header, name)
	}
}
