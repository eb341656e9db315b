package llm

import "bytes"

const (
	// chunkSize is the most of a growing text that waits to be counted.
	chunkSize = 2 << 10
	// exactSize is more text than any model takes. What comes after it is counted at the same rate.
	exactSize = 4 << 20
)

// chunkEnd is between two words if it can be, where no token is cut.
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

// tally sums the tokens of texts, in bounded memory.
type tally struct {
	tokenizer *Tokenizer
	// pending is a text that may go on.
	pending                []byte
	tokens, counted, extra int64
}

func (t *tally) addWhole(text []byte) {
	exact := min(int64(len(text)), exactSize-t.counted)
	t.tokens += t.tokenizer.Count(text[:exact])
	t.counted = t.counted + exact
	t.extra = t.extra + int64(len(text)) - exact
}

// add takes the next part of a text. Most replies report their usage, and a short one is then never counted.
func (t *tally) add(part []byte) {
	if len(part) > chunkSize {
		t.addWhole(t.pending)
		t.addWhole(part)
		t.pending = t.pending[:0]
	} else {
		t.pending = append(t.pending, part...)
		if len(t.pending) > chunkSize {
			end := chunkEnd(t.pending)
			t.addWhole(t.pending[:end])
			t.pending = t.pending[:copy(t.pending, t.pending[end:])]
		}
	}
}

func (t *tally) reset() { *t = tally{tokenizer: t.tokenizer, pending: t.pending[:0]} }

func (t *tally) total() int64 {
	return t.tokens + t.extra*t.tokens/exactSize + t.tokenizer.Count(t.pending)
}
