package llm

import "bytes"

const (
	// chunkSize is the most bytes of a growing text that are buffered before they are counted.
	chunkSize = 2 << 10
	// exactSize is the most bytes that are counted exactly, which is more than any model accepts.
	// Further text is estimated at the same rate of tokens per byte.
	exactSize = 4 << 20
)

// chunkEnd returns where to cut the first chunk off a text. It prefers the gap between two words,
// where no token is split.
func chunkEnd(text []byte) int {
	if len(text) <= chunkSize {
		return len(text)
	}
	if space := bytes.LastIndexByte(text[:chunkSize], ' '); space > 0 {
		if end := len(bytes.TrimRight(text[:space], " ")); end > chunkSize/2 {
			return end
		}
	}
	return len(wholeRunes(text, chunkSize))
}

// tally sums the tokens of texts in bounded memory.
type tally struct {
	tokenizer *Tokenizer
	// pending is the uncounted end of a text that may continue.
	pending []byte
	// tokens is the number of tokens in the text that was counted exactly.
	tokens int64
	// counted is the number of bytes that were counted exactly, and extra the number beyond those.
	counted, extra int64
}

// addWhole counts a complete text.
func (t *tally) addWhole(text []byte) {
	exact := min(int64(len(text)), exactSize-t.counted)
	t.tokens += t.tokenizer.Count(text[:exact])
	t.counted += exact
	t.extra += int64(len(text)) - exact
}

// add appends the next part of a growing text. Counting is put off until a chunk is full: most
// responses report their usage, so a short one never needs to be counted.
func (t *tally) add(part []byte) {
	if len(part) > chunkSize {
		t.addWhole(t.pending)
		t.addWhole(part)
		t.pending = t.pending[:0]
		return
	}
	t.pending = append(t.pending, part...)
	if len(t.pending) > chunkSize {
		end := chunkEnd(t.pending)
		t.addWhole(t.pending[:end])
		t.pending = t.pending[:copy(t.pending, t.pending[end:])]
	}
}

func (t *tally) reset() { *t = tally{tokenizer: t.tokenizer, pending: t.pending[:0]} }

// total returns the tokens of all text so far, including the pending text.
func (t *tally) total() int64 {
	return t.tokens + t.extra*t.tokens/exactSize + t.tokenizer.Count(t.pending)
}
