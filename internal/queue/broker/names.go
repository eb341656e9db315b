package broker

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"strings"
	"sync"
)

var strayPattern = regexp.MustCompile(`[^A-Za-z0-9-]`)

// Prefix starts the name of all that a queue stores, and ends in the layout's version.
// The digest keeps apart names that differ only in what a broker or a file system cannot tell apart.
func Prefix(namespace, name string) string {
	return strayPattern.ReplaceAllString(namespace+"-"+name, "-") + prefixEnd(namespace, name)
}

func prefixEnd(namespace, name string) string {
	sum := sha256.Sum256([]byte(namespace + "/" + name))
	return fmt.Sprintf("-%x-v1", sum[:4])
}

// Catalog finds the queues among a broker's streams or topics. It is safe for concurrent use.
type Catalog struct {
	// names caches the results of nameOf, which may take a search.
	names sync.Map
}

// Queues returns those whose names begin with start. streams has the names of all streams or topics.
// A queue that lacks one of its five is left out, since it is being created or deleted.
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
// Each hyphen may stand for a dot or an underscore, so it tries spellings until the digest agrees.
func nameOf(namespace, start, prefix string) string {
	rest, ok := strings.CutPrefix(prefix, strayPattern.ReplaceAllString(namespace+"-"+start, "-"))
	length := len(rest) - len(prefixEnd("", ""))
	if !ok || length < 0 {
		return ""
	}
	flat := rest[:length]
	end := rest[length:]
	isRight := func(spelling string) bool { return prefixEnd(namespace, start+spelling) == end }
	for _, separator := range []string{"-", "_", "."} {
		if spelling := strings.ReplaceAll(flat, "-", separator); isRight(spelling) {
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

// nextSpelling counts through the three separators as an odometer does. It returns false at the end.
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
