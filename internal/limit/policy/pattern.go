package policy

import (
	"net/netip"
	"strings"
)

// pattern is one value of a match.
type pattern struct {
	text string
	// pieces is nil where the text is plain, or a range.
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

type piece struct {
	kind    pieceKind
	text    string
	capture attribute
}

// capture is a path segment that a pattern named.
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

// glob goes back only to the last star, so no text makes it exponential.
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

func (p *pattern) isPlain() bool { return p.pieces == nil && !p.addresses.IsValid() }

func (p *pattern) mayOverlap(other pattern) bool {
	if p.addresses.IsValid() || other.addresses.IsValid() {
		return p.addresses.Overlaps(other.addresses) || p.pieces != nil || other.pieces != nil
	}
	a := p.prefix()
	b := other.prefix()
	return a == b || other.pieces != nil && strings.HasPrefix(a, b) || p.pieces != nil && strings.HasPrefix(b, a)
}

// prefix is the text that every match starts with.
func (p *pattern) prefix() string {
	if p.pieces == nil {
		return p.text
	}
	return p.pieces[0].text
}
