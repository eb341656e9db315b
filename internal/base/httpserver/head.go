package httpserver

import (
	"bufio"
	"bytes"
	"hash/maphash"
	"net/http"
	"strings"
	"sync"

	"golang.org/x/net/http/httpguts"
)

// A program that posts to one route sends the same head again and again, but for a few values of
// Content-Length. Parsing a head takes an eighth of a node's time, so a parser remembers a few.
const (
	rememberedHeads = 32
	// maxRememberedSize is the size in bytes of the largest head that is remembered.
	maxRememberedSize = 1 << 10
)

// headParser parses heads that are in memory with net/http's parser.
type headParser struct {
	source     bytes.Reader
	buffered   bufio.Reader
	remembered [rememberedHeads]parsedHead
}

// parsedHead is the head of an ordinary request, and the result of parsing it.
type parsedHead struct {
	hash    uint64
	text    []byte
	request *http.Request
}

// All connections share the parsers, which thus stay in the processor's cache.
var headParsers = sync.Pool{New: func() any { return new(headParser) }}

// headSeed is random, so that the time that a look-up takes tells a client nothing about the token in
// another client's head.
var headSeed = maphash.MakeSeed()

// parseHead parses a request's head, and returns nil unless the request is ordinary. Other requests
// may share the result, so it must not be modified, and its Body must not be read.
func parseHead(head []byte) *http.Request {
	p := headParsers.Get().(*headParser)
	defer headParsers.Put(p)
	if len(head) > maxRememberedSize || !bytes.HasPrefix(head, []byte(http.MethodPost)) {
		return p.parse(head)
	}
	hash := maphash.Bytes(headSeed, head)
	known := &p.remembered[hash%rememberedHeads]
	if known.hash != hash || !bytes.Equal(known.text, head) {
		*known = parsedHead{hash, append(known.text[:0], head...), p.parse(head)}
	}
	return known.request
}

func (p *headParser) parse(head []byte) *http.Request {
	p.source.Reset(head)
	p.buffered.Reset(&p.source)
	request, err := http.ReadRequest(&p.buffered)
	if err != nil || !isOrdinary(request) {
		return nil
	}
	return request
}

// headSize returns the length of input up to and including its first empty line, or 0 if there is no
// such line. It assumes that none ends within the first searched bytes.
func headSize(input []byte, searched int) int {
	for at := max(searched-len("\n\r"), 0); ; {
		next := bytes.IndexByte(input[at:], '\n')
		if next < 0 {
			return 0
		}
		at += next + 1
		if rest := input[at:]; bytes.HasPrefix(rest, []byte("\r\n")) {
			return at + 2
		} else if bytes.HasPrefix(rest, []byte("\n")) {
			return at + 1
		}
	}
}

// isOrdinary reports whether a request is one that net/http's server would accept and pass to its
// handler as it is, with a body of a known, small size.
func isOrdinary(r *http.Request) bool {
	isPlain := r.ProtoMajor == 1 && r.ProtoMinor == 1 && r.RequestURI[0] == '/' && r.Method != http.MethodConnect
	hasSmallBody := r.TransferEncoding == nil && r.ContentLength >= 0 && r.ContentLength <= maxBodySize
	if !isPlain || !hasSmallBody || r.Host == "" || !httpguts.ValidHostHeader(r.Host) {
		return false
	}
	for name, values := range r.Header {
		// The parser has checked the values, but it lets a name have spaces.
		if name == "Expect" || !httpguts.ValidHeaderFieldName(name) {
			return false
		}
		// net/http's server also finds "close" among words that no comma separates, unlike its parser.
		if name == "Connection" && strings.ContainsAny(values[0], " \t") {
			return false
		}
	}
	return true
}
