package policy

import (
	"net/netip"
	"strings"
)

// pattern is one value in a condition: plain text, a glob, or a range of addresses.
type pattern struct {
	text string
	// pieces has the parts of a glob. It is nil for plain text and for a range.
	pieces []piece
	// addresses is valid for an ip range.
	addresses netip.Prefix
}

type pieceKind uint8

const (
	literal pieceKind = iota
	star
	segment
)

// piece is a part of a glob: literal text, a star, or a named path segment such as {id}.
type piece struct {
	kind    pieceKind
	text    string
	capture attribute
}

// capture is the value of a named path segment in the request being evaluated.
type capture struct {
	attribute attribute
	text      string
}

func (p *pattern) matches(r *request, text string, captures *[]capture) bool {
	switch {
	case p.pieces != nil:
		return p.glob(text, captures)
	case p.addresses.IsValid():
		return p.addresses.Contains(r.address)
	}
	return p.text == text
}

// glob reports whether text matches the pattern's pieces, and if so appends the named segments to
// captures. It backtracks only to the last star, so no text makes it take exponential time.
func (p *pattern) glob(text string, captures *[]capture) bool {
	before := len(*captures)
	afterStar := -1
	resumeAt := 0
	capturedAtStar := before
	for i, at := 0, 0; ; i++ {
		// size is how many bytes piece i matches at this position, or -1 if it does not match.
		size := -1
		rest := text[at:]
		switch {
		case i == len(p.pieces):
			if rest == "" || afterStar == i {
				return true
			}
		case p.pieces[i].kind == star:
			size = 0
			afterStar = i + 1
			resumeAt = at
			capturedAtStar = len(*captures)
		case p.pieces[i].kind == segment:
			if name, _, _ := strings.Cut(rest, "/"); name != "" {
				size = len(name)
				*captures = append(*captures, capture{p.pieces[i].capture, name})
			}
		case strings.HasPrefix(rest, p.pieces[i].text):
			size = len(p.pieces[i].text)
		}
		if size >= 0 {
			at += size
			continue
		}
		if afterStar < 0 || resumeAt == len(text) {
			*captures = (*captures)[:before]
			return false
		}
		// Let the last star take one more byte, and try the pieces after it again.
		resumeAt++
		i = afterStar - 1
		at = resumeAt
		*captures = (*captures)[:capturedAtStar]
	}
}

// isPlain reports whether the pattern matches only its own text.
func (p *pattern) isPlain() bool { return p.pieces == nil && !p.addresses.IsValid() }

// mayOverlap reports whether one value could match both patterns. It errs towards true.
func (p *pattern) mayOverlap(other pattern) bool {
	if p.addresses.IsValid() || other.addresses.IsValid() {
		return p.addresses.Overlaps(other.addresses) || p.pieces != nil || other.pieces != nil
	}
	a := p.prefix()
	b := other.prefix()
	return a == b || other.pieces != nil && strings.HasPrefix(a, b) || p.pieces != nil && strings.HasPrefix(b, a)
}

// prefix returns the text that every matching value starts with.
func (p *pattern) prefix() string {
	if p.pieces == nil {
		return p.text
	}
	return p.pieces[0].text
}
