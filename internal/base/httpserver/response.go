package httpserver

import (
	"cmp"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/http/httpguts"
)

// maxPooledResponse is the size in bytes of the largest response whose memory is used again.
const maxPooledResponse = 64 << 10

// All connections share the responses, which thus stay in the processor's cache.
var responses = sync.Pool{New: func() any { return &response{header: http.Header{}} }}

// lazyResponse is an http.ResponseWriter that takes a response from the pool only when the handler
// begins to respond, and not while the handler waits.
type lazyResponse struct{ begun *response }

func (l *lazyResponse) Header() http.Header { return l.get().header }

func (l *lazyResponse) WriteHeader(status int) {
	if r := l.get(); r.status == 0 && status >= http.StatusOK {
		r.status = status
	}
}

func (l *lazyResponse) Write(p []byte) (int, error) {
	l.WriteHeader(http.StatusOK)
	r := l.get()
	if !allowsBody(r.status) {
		return 0, http.ErrBodyNotAllowed
	}
	r.body = append(r.body, p...)
	return len(p), nil
}

func (l *lazyResponse) get() *response {
	if l.begun == nil {
		l.begun = responses.Get().(*response)
	}
	return l.begun
}

// take returns the handler's response, and leaves l ready for the next request.
func (l *lazyResponse) take() *response {
	r := l.get()
	l.begun = nil
	return r
}

// response is a response in memory.
type response struct {
	header http.Header
	// status is 0 until the handler has set it, or has written.
	status        int
	body, encoded []byte
	// date is the value of the Date header during the second dateSecond.
	date       []byte
	dateSecond int64
}

func allowsBody(status int) bool {
	return status != http.StatusNoContent && status != http.StatusNotModified
}

// encode returns the response as it is sent. The result is valid until recycle.
func (r *response) encode(now time.Time, isHead, staysOpen bool) []byte {
	status := cmp.Or(r.status, http.StatusOK)
	b := strconv.AppendInt(append(r.encoded, "HTTP/1.1 "...), int64(status), 10)
	b = append(append(b, ' '), http.StatusText(status)...)
	for name, values := range r.header {
		if isFraming(name) || !httpguts.ValidHeaderFieldName(name) {
			continue
		}
		for _, value := range values {
			b = appendField(b, name, value)
		}
	}
	if _, hasType := r.header["Content-Type"]; !hasType && len(r.body) > 0 {
		b = appendField(b, "Content-Type", http.DetectContentType(r.body))
	}
	if second := now.Unix(); second != r.dateSecond {
		r.date = now.UTC().AppendFormat(r.date[:0], http.TimeFormat)
		r.dateSecond = second
	}
	b = append(append(b, "\r\nDate: "...), r.date...)
	if allowsBody(status) && (!isHead || len(r.body) > 0) {
		b = strconv.AppendInt(append(b, "\r\nContent-Length: "...), int64(len(r.body)), 10)
	}
	if !staysOpen {
		b = appendField(b, "Connection", "close")
	}
	b = append(b, "\r\n\r\n"...)
	if !isHead {
		b = append(b, r.body...)
	}
	r.encoded = b
	return b
}

// isFraming reports whether a header is one that encode writes itself, or must leave out.
func isFraming(name string) bool {
	return name == "Content-Length" || name == "Connection" || name == "Date" || name == "Transfer-Encoding"
}

// appendField ends the previous line, and appends a header. A line break in the value becomes a
// space, so that the value cannot add a header of its own.
func appendField(b []byte, name, value string) []byte {
	if strings.IndexByte(value, '\n') >= 0 || strings.IndexByte(value, '\r') >= 0 {
		value = strings.NewReplacer("\n", " ", "\r", " ").Replace(value)
	}
	return append(append(append(append(b, "\r\n"...), name...), ": "...), value...)
}

// recycle returns the response to the pool.
func (r *response) recycle() {
	if len(r.body) <= maxPooledResponse {
		clear(r.header)
		r.status = 0
		r.body = r.body[:0]
		r.encoded = r.encoded[:0]
		responses.Put(r)
	}
}
