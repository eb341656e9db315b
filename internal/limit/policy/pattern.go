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
		size := -1
		switch rest := text[at:]; {
		case i == len(p.pieces):
			if rest == "" || afterStar == i {
				return true
			}
		case p.pieces[i].kind == star:
			size, afterStar, resumeAt, capturedAtStar = 0, i+1, at, len(*captures)
		case p.pieces[i].kind == segment:
			if name, _, _ := strings.Cut(rest, "/"); name != "" {
				size, *captures = len(name), append(*captures, capture{p.pieces[i].capture, name})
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
		resumeAt++
		i, at, *captures = afterStar-1, resumeAt, (*captures)[:capturedAtStar]
	}
}
