package llm

import (
	"bytes"
	"unicode"
	"unicode/utf8"
)

// class is a bit set of character classes. A letter without case, or a mark, is both upper and
// lower.
type class uint8

const (
	upper class = 1 << iota
	lower
	digit
	space
	lineEnd
	symbol
)

func classOf(r rune) class {
	switch {
	case r >= 0x4E00 && r <= 0x9FA5:
		return upper | lower // a shortcut for common Han characters, which are slow to look up
	case r == '\r' || r == '\n':
		return space | lineEnd
	case unicode.IsLower(r):
		return lower
	case unicode.IsUpper(r) || unicode.IsTitle(r):
		return upper
	case unicode.IsLetter(r):
		return upper | lower
	case unicode.IsMark(r):
		return upper | lower | symbol
	case unicode.IsNumber(r):
		return digit
	case unicode.IsSpace(r):
		return space
	}
	return symbol
}

// at returns the class of the character at text[i], and the index of the next character. The class
// is 0 at the end of the text.
func (t *Tokenizer) at(text []byte, i int) (c class, next int) {
	if i >= len(text) {
		return 0, i
	}
	if text[i] < utf8.RuneSelf {
		return t.ascii[text[i]], i + 1
	}
	r, size := utf8.DecodeRune(text[i:])
	return classOf(r), i + size
}

// skip returns the index of the first character from i on that is not in the wanted class.
func (t *Tokenizer) skip(text []byte, i int, wanted class) int {
	for {
		c, next := t.at(text, i)
		if c&wanted == 0 {
			return i
		}
		i = next
	}
}

// piece returns the length of the text's first piece: a word, up to three digits, or a run of
// symbols or spaces. It does the work of o200k_base's splitting pattern. No token spans two pieces.
func (t *Tokenizer) piece(text []byte) int {
	first, next := t.at(text, 0)
	if first&(upper|lower) != 0 {
		return t.word(text, 0)
	}
	second, afterSecond := t.at(text, next)
	switch {
	case first == digit && second != digit:
		return next
	case first == digit:
		if third, end := t.at(text, afterSecond); third == digit {
			return end
		}
		return afterSecond
	case first&lineEnd == 0 && second&(upper|lower) != 0:
		return t.word(text, next)
	case first == symbol || text[0] == ' ' && second == symbol:
		end := t.skip(text, next, symbol)
		for end < len(text) && (text[end] == '\r' || text[end] == '\n' || text[end] == '/') {
			end++
		}
		return end
	}
	end := t.skip(text, next, space)
	if last := bytes.LastIndexAny(text[:end], "\r\n"); last >= 0 {
		return last + 1
	}
	if end == len(text) || end == next {
		return end
	}
	// The last space goes with what follows.
	_, size := utf8.DecodeLastRune(text[:end])
	return end - size
}

// word returns the end of the word that starts at the given index. A word is any capitals, then any
// small letters, and then any English contraction.
func (t *Tokenizer) word(text []byte, end int) int {
	caseless := 0
	c, next := t.at(text, end)
	for ; c&upper != 0; c, next = t.at(text, end) {
		end = next
		if c&lower != 0 {
			caseless = end
		}
	}
	if c&lower != 0 {
		end = t.skip(text, next, lower)
	} else if caseless > 0 {
		end = caseless
	}
	if end < len(text) && text[end] == '\'' {
		for _, ending := range [...]string{"s", "t", "re", "ve", "m", "ll", "d"} {
			rest := text[end+1:]
			if len(rest) >= len(ending) && bytes.EqualFold(rest[:len(ending)], []byte(ending)) {
				return end + 1 + len(ending)
			}
		}
	}
	return end
}
