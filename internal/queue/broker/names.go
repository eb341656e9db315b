package broker

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"strings"
	"sync"
)

var unsafeCharPattern = regexp.MustCompile(`[^A-Za-z0-9-]`)

// Prefix returns the prefix of the names of a queue's streams or topics. It ends in a digest and
// the version of the stored layout. The digest keeps apart names that differ only in ways that a
// broker or a file system cannot represent, such as punctuation or letter case.
func Prefix(namespace, name string) string {
	return unsafeCharPattern.ReplaceAllString(namespace+"-"+name, "-") + prefixEnd(namespace, name)
}

// prefixEnd returns the digest and version at the end of a Prefix.
func prefixEnd(namespace, name string) string {
	sum := sha256.Sum256([]byte(namespace + "/" + name))
	return fmt.Sprintf("-%x-v1", sum[:4])
}

// Catalog finds the queues among a broker's streams or topics. The zero value is ready to use, and
// is safe for concurrent use.
type Catalog struct {
	// names caches the results of nameOf, which may take a search.
	names sync.Map
}

// Queues returns the names of the namespace's queues that begin with start. streams has the names
// of all of the broker's streams or topics. A queue that lacks any of its five streams is left out,
// since it is being created or deleted.
func (c *Catalog) Queues(namespace, start string, streams map[string]bool) (names []string) {
	for stream := range streams {
		prefix, isWhole := strings.CutSuffix(stream, "-jobs")
		for table := range Tables {
			isWhole = isWhole && streams[prefix+"-"+table.String()]
		}
		if !isWhole {
			continue
		}
		key := [...]string{namespace, start, prefix}
		name, isKnown := c.names.Load(key)
		if !isKnown {
			name = nameOf(namespace, start, prefix)
			c.names.Store(key, name)
		}
		if name != "" {
			names = append(names, name.(string))
		}
	}
	return names
}

// maxSpellings bounds the search of nameOf to about half a second.
const maxSpellings = 1 << 20

// nameOf reverses Prefix for a name that begins with start, and returns "" for any other prefix.
// Each hyphen in the prefix may stand for a dot or an underscore, so it tries spellings until the
// digest matches.
func nameOf(namespace, start, prefix string) string {
	rest, ok := strings.CutPrefix(prefix, unsafeCharPattern.ReplaceAllString(namespace+"-"+start, "-"))
	length := len(rest) - len(prefixEnd("", ""))
	if !ok || length < 0 {
		return ""
	}
	flat := rest[:length]
	end := rest[length:]
	isRight := func(spelling string) bool { return prefixEnd(namespace, start+spelling) == end }
	for _, separator := range []string{"-", "_", "."} {
		spelling := strings.ReplaceAll(flat, "-", separator)
		if isRight(spelling) {
			return start + spelling
		}
	}
	spelling := []byte(flat)
	for tries := 0; tries < maxSpellings && nextSpelling(spelling); tries++ {
		if isRight(string(spelling)) {
			return start + string(spelling)
		}
	}
	return ""
}

// nextSpelling advances spelling to the next combination of hyphens, underscores and dots, as an
// odometer does. It returns false after the last.
func nextSpelling(spelling []byte) bool {
	for i, letter := range spelling {
		switch letter {
		case '-':
			spelling[i] = '_'
			return true
		case '_':
			spelling[i] = '.'
			return true
		case '.':
			spelling[i] = '-'
		}
	}
	return false
}
