package httpcache

import (
	"bytes"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// Whole is a response with all of a body that is at hand.
func Whole(status int, header http.Header, body []byte) *http.Response {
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

// Respond gives the answer, or the 304 or the range that the request's header asks for, which may be nil.
func (a *Answer) Respond(request http.Header) *http.Response {
	if a.Status != http.StatusOK ||
		request["If-None-Match"] == nil && request["If-Modified-Since"] == nil && request["Range"] == nil {
		return Whole(a.Status, a.Header.Clone(), a.Body)
	}
	w := &recorder{header: a.Header.Clone()}
	if w.header["Content-Type"] == nil {
		w.header["Content-Type"] = nil // or one would be guessed
	}
	// Many small ranges would make much work of one request.
	if strings.Contains(request.Get("Range"), ",") {
		request = request.Clone()
		delete(request, "Range")
	}
	modified, _ := http.ParseTime(a.Header.Get("Last-Modified")) // the zero time is none
	http.ServeContent(w, &http.Request{Method: http.MethodGet, Header: request}, "", modified, bytes.NewReader(a.Body))
	if w.status == http.StatusNotModified {
		delete(w.header, "Content-Length")
	}
	return Whole(w.status, w.header, w.Bytes())
}

type recorder struct {
	bytes.Buffer
	status int
	header http.Header
}

func (r *recorder) Header() http.Header    { return r.header }
func (r *recorder) WriteHeader(status int) { r.status = status }

func wholeSeconds(d time.Duration) string { return strconv.FormatInt(int64(max(d, 0)/time.Second), 10) }

// SetAge says how long ago the upstream gave an answer.
func SetAge(header http.Header, age time.Duration) { header["Age"] = []string{wholeSeconds(age)} }

// DropHopByHop removes the headers that were for one connection only.
func DropHopByHop(header http.Header) {
	for name := range strings.SplitSeq(strings.Join(header["Connection"], ","), ",") {
		header.Del(strings.TrimSpace(name))
	}
	for _, name := range []string{"Connection", "Keep-Alive", "Proxy-Authenticate", "Proxy-Authentication-Info", "Proxy-Authorization", "Proxy-Connection", "Te", "Transfer-Encoding", "Upgrade"} {
		delete(header, name)
	}
}
