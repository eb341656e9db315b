package rfc9111

import (
	"crypto/sha256"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/base/binenc"
)

// Entry is a cached response. It must not be modified once it is stored, and is then safe for
// concurrent use. The zero Entry records that a response could not be cached.
//
// Several methods take held, which is the time since the entry was stored.
type Entry struct {
	Status int
	Header http.Header
	Body   []byte

	// vary names the request headers that the response depends on.
	vary []string
	// selector is a digest of the values that those headers had in the original request.
	selector string
	// owner identifies the caller that the response was made for. It is empty if the response is
	// public.
	owner string

	// initialAge is the response's age when it arrived.
	initialAge time.Duration
	// lifetime is the age up to which the response is fresh.
	lifetime time.Duration
	// These two fields hold the Cache-Control directives of the same names.
	staleIfError, staleWhileRevalidate time.Duration
	// ownLifetime is true if the lifetime comes from the route's rules and not from the upstream.
	ownLifetime bool
	// mustRevalidate is true if the upstream forbids serving the response stale, other than under
	// stale-if-error.
	mustRevalidate bool
}

// Age returns the response's age as HTTP defines it: its age on arrival plus held.
func (e *Entry) Age(held time.Duration) time.Duration { return e.initialAge + held }

// FreshFor returns how much longer the entry is fresh. The result is negative if it is stale.
func (e *Entry) FreshFor(held time.Duration) time.Duration { return e.lifetime - e.Age(held) }

// ServesWhileRefreshed reports whether the upstream's stale-while-revalidate allows the entry to be
// served while it is being refreshed.
func (e *Entry) ServesWhileRefreshed(held time.Duration) bool {
	return e.staleWhileRevalidate > 0 && !e.mustRevalidate && e.FreshFor(held)+e.staleWhileRevalidate > 0
}

// hasValidator reports whether the entry can be revalidated with a conditional request.
func (e *Entry) hasValidator() bool {
	return e.Header["Etag"] != nil || e.Header["Last-Modified"] != nil
}

// VariesBy returns the sorted, canonical names of the request headers that a response with this
// header depends on. These are the names in Vary, and some that servers often forget.
func VariesBy(header http.Header) (names []string) {
	for name := range strings.SplitSeq(strings.Join(header["Vary"], ","), ",") {
		name = strings.TrimSpace(name)
		if name != "" {
			names = append(names, http.CanonicalHeaderKey(name))
		}
	}
	// Servers forget to list Accept-Encoding, and a client cannot read a coding that it did not ask
	// for.
	if header["Content-Encoding"] != nil {
		names = append(names, "Accept-Encoding")
	}
	// Servers also forget to list Origin, and a browser refuses a response that allows another
	// site.
	if allowed := header.Get("Access-Control-Allow-Origin"); allowed != "" && allowed != "*" {
		names = append(names, "Origin")
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// VariesBy returns the names of the request headers that the entry depends on. The caller must not
// modify the slice.
func (e *Entry) VariesBy() []string { return e.vary }

// IsPublic reports whether the route or the upstream has declared the response to be the same for
// all callers.
func (e *Entry) IsPublic() bool { return e.owner == "" }

// IsFor reports whether the entry may be served to the caller that owner identifies. owner is empty
// on a public route, whose entries may be served to anyone.
func (e *Entry) IsFor(owner string) bool { return e.IsPublic() || owner == "" || owner == e.owner }

// selectorOf returns a digest of the request's values for the headers in vary, or "" if vary is
// empty.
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
		// A flag tells an absent header from an empty one.
		isPresent := int64(min(len(request[name]), 1))
		text = binenc.Text(text, name)
		text = binenc.Ints(text, isPresent)
		text = binenc.Text(text, value)
	}
	digest := sha256.Sum256(text)
	return string(digest[:])
}

// MatchesVary reports whether the request has the same values as the original request in all
// headers that the entry varies by.
func (e *Entry) MatchesVary(request http.Header) bool { return e.selector == e.Selector(request) }

// Selector returns a digest of the request's values for the headers that the entry varies by.
// Requests with equal digests can share a response.
func (e *Entry) Selector(request http.Header) string { return selectorOf(e.vary, request) }

// SetConditionals adds If-None-Match and If-Modified-Since to a request, from the entry's
// validators. It reports whether the entry has any.
func (e *Entry) SetConditionals(request http.Header) bool {
	if etag := e.Header.Get("Etag"); etag != "" {
		request.Set("If-None-Match", etag)
	}
	if modified := e.Header.Get("Last-Modified"); modified != "" {
		request.Set("If-Modified-Since", modified)
	}
	return e.hasValidator()
}

// MergeHeader returns a copy of the entry's header, updated with the header of a 304 response. The
// fields that describe the stored body are kept.
func (e *Entry) MergeHeader(notModified http.Header) http.Header {
	header := e.Header.Clone()
	delete(header, "Age")
	for name, values := range notModified {
		switch name {
		case "Content-Length", "Content-Encoding", "Content-Range", "Content-Md5", "Etag":
		// These describe the stored body, which has not changed.
		default:
			header[name] = values
		}
	}
	return header
}

// Size estimates the bytes that the entry takes in memory.
func (e *Entry) Size() int {
	size := 200 + cap(e.Body)
	for name, values := range e.Header {
		for _, value := range values {
			size += 64 + len(name) + len(value)
		}
	}
	return size
}

const (
	// format is the version of the stored format, and the first number of an encoded entry.
	format = 2
	// formatWithoutOwner is an earlier version, which does not record the owner. Unless such an
	// entry is public, it gets unknownOwner, which matches no caller.
	formatWithoutOwner = 1
	unknownOwner       = "unknown"
)

// These are the bits of an encoded entry's flags.
const (
	flagOwnLifetime    = 1
	flagMustRevalidate = 2
)

// Encode returns the entry in its stored format, which Decode reads.
func (e *Entry) Encode() []byte {
	var flags int64
	if e.ownLifetime {
		flags |= flagOwnLifetime
	}
	if e.mustRevalidate {
		flags |= flagMustRevalidate
	}
	b := binenc.Ints(
		make([]byte, 0, e.Size()),
		format,
		int64(e.Status),
		flags,
		int64(e.initialAge),
		int64(e.lifetime),
		int64(e.staleIfError),
		int64(e.staleWhileRevalidate),
	)
	b = binenc.Text(b, e.Body)
	b = binenc.Text(b, e.selector)
	b = binenc.Text(b, strings.Join(e.vary, ","))
	b = binenc.Text(b, e.owner)
	return binenc.Header(b, e.Header)
}

// Decode parses an entry that Encode wrote. The entry's body shares memory with content. Decode
// returns an error if the content is damaged or has an unknown version.
func Decode(content []byte) (*Entry, error) {
	r := binenc.NewReader(content)
	version := r.Int()
	status := r.Int()
	flags := r.Int()
	e := &Entry{
		Status:         int(status),
		ownLifetime:    flags&flagOwnLifetime != 0,
		mustRevalidate: flags&flagMustRevalidate != 0,
	}
	for _, span := range []*time.Duration{&e.initialAge, &e.lifetime, &e.staleIfError, &e.staleWhileRevalidate} {
		*span = time.Duration(r.Int())
	}
	e.Body = slices.Clip(r.Text())
	e.selector = string(r.Text())
	e.vary = strings.FieldsFunc(string(r.Text()), func(r rune) bool { return r == ',' })
	if version == format {
		e.owner = string(r.Text())
	}
	e.Header = r.Header()
	if version == formatWithoutOwner && status != 0 && !SaysPublic(e.Header) {
		e.owner = unknownOwner
	}
	isKnownFormat := version == format || version == formatWithoutOwner
	isKnownStatus := status == 0 || status >= http.StatusOK && status < http.StatusInternalServerError
	if r.Failed() || !isKnownFormat || !isKnownStatus {
		return nil, errors.New("it is not a cache entry that this release can read")
	}
	return e, nil
}
