package httpcache

import (
	"crypto/sha256"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/base/binenc"
)

// Answer is a stored response, which must not be changed. The zero one stands for a response that could not be stored.
type Answer struct {
	Status int
	Header http.Header
	Body   []byte

	// selector is a digest of the request's headers that vary names.
	vary     []string
	selector string
	// owner stands for the caller that it was given to. It is empty if the answer is public.
	owner string

	initialAge, lifetime, staleIfError, staleWhileRevalidate time.Duration
	// ownLifetime says that the lifetime is the route's, not the upstream's.
	ownLifetime, mustRevalidate bool
}

// Age is the answer's after it has been held that long.
func (a *Answer) Age(held time.Duration) time.Duration { return a.initialAge + held }

// Left is how long it is still fresh, and negative if it is stale.
func (a *Answer) Left(held time.Duration) time.Duration { return a.lifetime - a.Age(held) }

// ServesWhileRefreshed reports whether the upstream lets it be given while it is being refreshed.
func (a *Answer) ServesWhileRefreshed(held time.Duration) bool {
	return a.staleWhileRevalidate > 0 && !a.mustRevalidate && a.Left(held)+a.staleWhileRevalidate > 0
}

func (a *Answer) hasValidator() bool {
	return a.Header["Etag"] != nil || a.Header["Last-Modified"] != nil
}

// VariesBy lists the request's headers that an answer with this header depends on.
func VariesBy(header http.Header) (names []string) {
	for name := range strings.SplitSeq(strings.Join(header["Vary"], ","), ",") {
		name = strings.TrimSpace(name)
		if name != "" {
			names = append(names, http.CanonicalHeaderKey(name))
		}
	}
	// Servers forget this one, and a client cannot read a coding that it did not ask for.
	if header["Content-Encoding"] != nil {
		names = append(names, "Accept-Encoding")
	}
	// They forget this one too, and a browser refuses an answer that allows another site.
	if allowed := header.Get("Access-Control-Allow-Origin"); allowed != "" && allowed != "*" {
		names = append(names, "Origin")
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// VariesBy lists the request's headers that the answer depends on. The list must not be changed.
func (a *Answer) VariesBy() []string { return a.vary }

// IsPublic reports whether the route or the upstream has said that the answer is for all callers.
func (a *Answer) IsPublic() bool { return a.owner == "" }

// IsFor reports whether the answer may go to the caller that owner stands for. That is empty on a
// public route, whose answers go to anyone.
func (a *Answer) IsFor(owner string) bool { return a.IsPublic() || owner == "" || owner == a.owner }

func selectorOf(vary []string, request http.Header) string {
	if len(vary) == 0 {
		return ""
	}
	var text []byte
	for _, name := range vary {
		value := strings.Join(request[name], ", ")
		if name == "Accept-Encoding" || name == "Accept-Language" {
			value = strings.ToLower(strings.ReplaceAll(value, " ", ""))
		}
		text = binenc.Text(binenc.Ints(binenc.Text(text, name), int64(min(len(request[name]), 1))), value)
	}
	digest := sha256.Sum256(text)
	return string(digest[:])
}

// Suits reports whether the request has the headers that the answer varies by.
func (a *Answer) Suits(request http.Header) bool { return a.selector == a.Selector(request) }

// Selector is equal for requests that can share an answer that varies as this one does.
func (a *Answer) Selector(request http.Header) string { return selectorOf(a.vary, request) }

// Ask makes a request conditional on the answer, and reports whether it could.
func (a *Answer) Ask(request http.Header) bool {
	for validator, condition := range map[string]string{"Etag": "If-None-Match", "Last-Modified": "If-Modified-Since"} {
		if value := a.Header.Get(validator); value != "" {
			request.Set(condition, value)
		}
	}
	return a.hasValidator()
}

// Updated is the answer's header with that of a 304, but for what describes the body.
func (a *Answer) Updated(news http.Header) http.Header {
	header := a.Header.Clone()
	delete(header, "Age")
	for name, values := range news {
		if !slices.Contains(
			[]string{"Content-Length", "Content-Encoding", "Content-Range", "Content-Md5", "Etag"},
			name,
		) {
			header[name] = values
		}
	}
	return header
}

// Size is about what it takes in memory.
func (a *Answer) Size() int {
	size := 200 + cap(a.Body)
	for name, values := range a.Header {
		for _, value := range values {
			size += 64 + len(name) + len(value)
		}
	}
	return size
}

const (
	// format starts an encoded answer, which is stored data.
	format = 2
	// formatWithoutOwner does not say whose the answer is, so it is no one's unless it is public.
	formatWithoutOwner = 1
	unknownOwner       = "unknown"
)

// Encode is undone by Decode.
func (a *Answer) Encode() []byte {
	flags := map[bool]int64{true: 1}[a.ownLifetime] | map[bool]int64{true: 2}[a.mustRevalidate]
	b := binenc.Ints(
		make([]byte, 0, a.Size()),
		format,
		int64(a.Status),
		flags,
		int64(a.initialAge),
		int64(a.lifetime),
		int64(a.staleIfError),
		int64(a.staleWhileRevalidate),
	)
	b = binenc.Text(binenc.Text(binenc.Text(b, a.Body), a.selector), strings.Join(a.vary, ","))
	return binenc.Header(binenc.Text(b, a.owner), a.Header)
}

// Decode gives an answer whose body shares the content's memory.
func Decode(content []byte) (*Answer, error) {
	r := binenc.NewReader(content)
	version := r.Int()
	status := r.Int()
	flags := r.Int()
	a := &Answer{Status: int(status), ownLifetime: flags&1 != 0, mustRevalidate: flags&2 != 0}
	for _, span := range []*time.Duration{&a.initialAge, &a.lifetime, &a.staleIfError, &a.staleWhileRevalidate} {
		*span = time.Duration(r.Int())
	}
	a.Body, a.selector = slices.Clip(r.Text()), string(r.Text())
	a.vary = strings.FieldsFunc(string(r.Text()), func(r rune) bool { return r == ',' })
	if version == format {
		a.owner = string(r.Text())
	}
	a.Header = r.Header()
	if version == formatWithoutOwner && status != 0 && !SaysPublic(a.Header) {
		a.owner = unknownOwner
	}
	isKnownFormat := version == format || version == formatWithoutOwner
	isKnownStatus := status == 0 || status >= http.StatusOK && status < http.StatusInternalServerError
	if r.Failed() || !isKnownFormat || !isKnownStatus {
		return nil, errors.New("it is not a stored answer that this release can read")
	}
	return a, nil
}
