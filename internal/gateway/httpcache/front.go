package httpcache

import (
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pquerna/cachecontrol/cacheobject"
)

// Advertise tells the caches in front how long they may keep an answer that has been held that
// long. fresh is how long this copy is used from its arrival, which has the jitter in it.
func (a *Answer) Advertise(header http.Header, held, fresh time.Duration) {
	// Rounding down would leave nothing of a lifetime of one second.
	lifetime := min(a.lifetime, (a.initialAge + fresh + time.Second - 1).Truncate(time.Second))
	if a.ownLifetime && lifetime > 0 {
		control := "max-age=" + wholeSeconds(lifetime)
		if stated := header["Cache-Control"]; stated != nil {
			control = strings.Join(stated, ", ") + ", " + control
		}
		header["Cache-Control"] = []string{control}
	}

	// nginx does not count Age, and would keep the answer for its whole lifetime again.
	left := lifetime
	if age := a.Age(held); age >= time.Second {
		left -= age
	} else if a.ownLifetime || lifetime == 0 {
		return
	}
	if stated := header["X-Accel-Expires"]; stated != nil {
		if n, err := strconv.ParseUint(stated[0], 10, 31); err == nil {
			left = min(left, time.Duration(n)*time.Second)
		}
	}
	header["X-Accel-Expires"] = []string{wholeSeconds(left)}
}

// Vary gathers the names for an answer's Vary, each once.
type Vary struct {
	names []string
	// size is the length of the header's value, with one separator too many.
	size int
}

const varySeparator = ", "

// VaryOf starts with the names that the header has.
func VaryOf(header http.Header) Vary {
	v := Vary{names: make([]string, 0, 8)}
	for _, line := range header["Vary"] {
		for name := range strings.SplitSeq(line, ",") {
			v.Add(strings.TrimSpace(name))
		}
	}
	return v
}

// Add passes over the names that are there already.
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

// AddWithin adds only the names that leave the header's value no longer than size.
func (v *Vary) AddWithin(size int, names ...string) {
	for _, name := range names {
		if v.size+len(name) <= size {
			v.Add(name)
		}
	}
}

// Set writes one line, since nginx before 1.23 reads only the last.
func (v *Vary) Set(header http.Header) {
	switch {
	case slices.Contains(v.names, "*"):
		header["Vary"] = []string{"*"} // nginx knows a star only by itself
	case len(v.names) > 0:
		header["Vary"] = []string{strings.Join(v.names, varySeparator)}
	}
}

// SaysPublic reports whether the upstream has marked an answer as the same for all callers.
func SaysPublic(header http.Header) bool {
	control, err := cacheobject.ParseResponseCacheControl(strings.Join(header["Cache-Control"], ", "))
	return err == nil && control.Public && !control.PrivatePresent
}

// Restrict puts private or no-store in the place of whatever lets a shared cache keep an answer.
func Restrict(header http.Header, directive string) {
	for name := range header {
		// A CDN obeys a header of its own before Cache-Control. RFC 9213 gives those the suffix.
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
