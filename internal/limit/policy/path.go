package policy

import (
	"bytes"
	"strconv"
	"strings"
)

// isNormalPath is a quick check that a path is already normal, which saves copying most paths. It
// may report false for a normal path.
func isNormalPath(path string) bool {
	if len(path) <= 1 {
		return path == "" || path == "/"
	}
	for i := 1; i < len(path); i++ {
		c := path[i]
		if c <= '?' && (c == '?' || c == '#' || c == '%' || path[i-1] == '/' && (c == '/' || c == '.')) {
			return false
		}
	}
	return path[0] == '/' && path[len(path)-1] != '/'
}

// appendNormalPath appends the path without any scheme and host, query, repeated and trailing
// slashes, dot segments and needless escapes.
func appendNormalPath(b []byte, path string) []byte { return appendPath(b, path, !keepDots) }

const keepDots = true

// appendPath is like appendNormalPath, but keeps the segments . and .. if dots is set.
func appendPath(b []byte, path string, dots bool) []byte {
	if i := strings.IndexAny(path, "?#"); i >= 0 {
		path = path[:i]
	}
	if scheme, rest, ok := strings.Cut(path, "://"); ok && !strings.Contains(scheme, "/") {
		_, path, _ = strings.Cut(rest, "/")
	}
	root := len(b)
	for segment := range strings.SplitSeq(path, "/") {
		start := len(b)
		b = appendUnescaped(append(b, '/'), segment)
		added := b[start:]
		switch {
		case len(added) == 1, string(added) == "/." && !dots:
			b = b[:start]
		case string(added) == "/.." && !dots:
			b = b[:root+max(bytes.LastIndexByte(b[root:start], '/'), 0)]
		}
	}
	if len(b) == root {
		b = append(b, '/')
	}
	return b
}

// appendUnescaped appends a segment with its percent escapes decoded, except for the characters
// that would change the path's structure.
func appendUnescaped(b []byte, segment string) []byte {
	const hexDigits = "0123456789ABCDEF"
	for i := 0; i < len(segment); i++ {
		c := segment[i]
		if c == '%' && i+2 < len(segment) {
			if decoded, err := strconv.ParseUint(segment[i+1:i+3], 16, 8); err == nil {
				c = byte(decoded)
				i += 2
			}
		}
		if c == '/' || c == '%' || c == '?' || c == '#' {
			b = append(b, '%', hexDigits[c>>4], hexDigits[c&15])
		} else {
			b = append(b, c)
		}
	}
	return b
}

// NormalPath returns a path as the path attribute has it: without any scheme and host, query,
// repeated and trailing slashes, dot segments and needless escapes.
func NormalPath(path string) string {
	if isNormalPath(path) {
		return path
	}
	return string(appendNormalPath(nil, path))
}
