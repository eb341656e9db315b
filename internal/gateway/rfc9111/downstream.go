package rfc9111

import (
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pquerna/cachecontrol/cacheobject"
)

// Advertise sets the headers that tell downstream caches how long they may keep the response. fresh
// is how long the gateway uses the entry from its arrival, with jitter applied, and held is the
// time since the entry was stored.
func (e *Entry) Advertise(header http.Header, held, fresh time.Duration) {
	// Rounding down would leave nothing of a lifetime of one second.
	lifetime := min(e.lifetime, (e.initialAge + fresh + time.Second - 1).Truncate(time.Second))
	if e.ownLifetime && lifetime > 0 {
		control := "max-age=" + wholeSeconds(lifetime)
		if stated := header["Cache-Control"]; stated != nil {
			control = strings.Join(stated, ", ") + ", " + control
		}
		header["Cache-Control"] = []string{control}
	}

	// nginx ignores Age, and would keep the response for its whole lifetime again. X-Accel-Expires
	// tells it how much is left.
	left := lifetime
	if age := e.Age(held); age >= time.Second {
		left -= age
	} else if e.ownLifetime || lifetime == 0 {
		return
	}
	if stated := header["X-Accel-Expires"]; stated != nil {
		if n, err := strconv.ParseUint(stated[0], 10, 31); err == nil {
			left = min(left, time.Duration(n)*time.Second)
		}
	}
	header["X-Accel-Expires"] = []string{wholeSeconds(left)}
}

// Vary collects the header names for a response's Vary header, without duplicates. It is not safe
// for concurrent use.
type Vary struct {
	names []string
	// size is the length of the header's value, with one separator too many.
	size int
}

const varySeparator = ", "

// VaryOf returns a Vary that starts with the names in the header's Vary.
func VaryOf(header http.Header) Vary {
	v := Vary{names: make([]string, 0, 8)}
	for _, line := range header["Vary"] {
		for name := range strings.SplitSeq(line, ",") {
			v.Add(strings.TrimSpace(name))
		}
	}
	return v
}

// Add appends the names that are not present yet, ignoring case.
func (v *Vary) Add(names ...string) {
	for _, name := range names {
		isThere := slices.ContainsFunc(v.names, func(other string) bool {
			return len(name) == len(other) && strings.EqualFold(name, other)
		})
		if name != "" && !isThere {
			v.names = append(v.names, name)
			v.size += len(name) + len(varySeparator)
		}
	}
}

// AddWithin is like Add, but skips each name that would make the header's value longer than size
// bytes.
func (v *Vary) AddWithin(size int, names ...string) {
	for _, name := range names {
		if v.size+len(name) <= size {
			v.Add(name)
		}
	}
}

// Set writes the names to the header's Vary, if there are any. It writes a single line, since nginx
// before 1.23 reads only the last.
func (v *Vary) Set(header http.Header) {
	switch {
	case slices.Contains(v.names, "*"):
		header["Vary"] = []string{"*"} // nginx recognizes a star only when it stands alone
	case len(v.names) > 0:
		header["Vary"] = []string{strings.Join(v.names, varySeparator)}
	}
}

// SaysPublic reports whether a response's Cache-Control marks it as public, and not also as
// private.
func SaysPublic(header http.Header) bool {
	control, err := cacheobject.ParseResponseCacheControl(strings.Join(header["Cache-Control"], ", "))
	return err == nil && control.Public && !control.PrivatePresent
}

// Restrict keeps shared caches from storing a response. directive must be "private" or "no-store".
// It replaces whatever in Cache-Control allows shared caching, and removes the caching headers that
// are addressed to CDNs and proxies.
func Restrict(header http.Header, directive string) {
	for name := range header {
		// A CDN obeys its own header in preference to Cache-Control. RFC 9213 gives such headers
		// this suffix.
		isTargeted := strings.HasSuffix(name, "-Cache-Control")
		if isTargeted || name == "Surrogate-Control" || name == "Edge-Control" || name == "X-Accel-Expires" {
			delete(header, name)
		}
	}
	kept := append(make([]string, 0, 4), directive)
	for _, line := range header["Cache-Control"] {
		for other := range strings.SplitSeq(line, ",") {
			other = strings.TrimSpace(other)
			lower := strings.ToLower(other)
			isForShared := lower == "public" || strings.HasPrefix(lower, "s-maxage")
			if directive == "private" && other != "" && !isForShared && lower != "private" {
				kept = append(kept, other)
			}
		}
	}
	header["Cache-Control"] = []string{strings.Join(kept, ", ")}
}
