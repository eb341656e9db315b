package llm

import (
	"slices"
	"unicode/utf8"

	"github.com/cespare/xxhash/v2"
	"github.com/tiktoken-go/tokenizer/codec"
)

const (
	// longestPiece is that of the longest token. A longer run is cut there, which keeps the time linear.
	longestPiece = 128
	rankBits     = 18
	noRank       = 1<<rankBits - 1
	slots        = 1 << 19
	batch        = 32
)

// Tokenizer counts by o200k_base. It takes only the vocabulary from the library, whose own counting
// is too slow for the way to a first token, and a test holds the two equal. It is safe for concurrent use.
type Tokenizer struct {
	// ranks is a hash table. A slot has a token's rank under the upper bits of its hash, or is 0.
	ranks [slots]uint64
	pairs [1 << 16]uint32
	ascii [utf8.RuneSelf]class
}

// NewTokenizer takes about a tenth of a second.
func NewTokenizer() *Tokenizer {
	t := &Tokenizer{}
	vocabulary := codec.NewO200kBase()
	for rank := range uint(noRank) {
		token, err := vocabulary.Decode([]uint{rank})
		if err != nil {
			break
		}
		hash := xxhash.Sum64String(token)
		slot := hash % slots
		for t.ranks[slot] != 0 {
			slot = (slot + 1) % slots
		}
		t.ranks[slot] = hash&^noRank | uint64(rank)
	}
	for pair := range t.pairs {
		t.pairs[pair] = t.rank([]byte{byte(pair >> 8), byte(pair)})
	}
	for c := range t.ascii {
		t.ascii[c] = classOf(rune(c))
	}
	return t
}

func (t *Tokenizer) rank(token []byte) uint32 {
	hash := xxhash.Sum64(token)
	for slot := hash % slots; t.ranks[slot] != 0; slot = (slot + 1) % slots {
		if (t.ranks[slot]^hash)>>rankBits == 0 {
			return uint32(t.ranks[slot] & noRank)
		}
	}
	return noRank
}

// Count allocates nothing.
func (t *Tokenizer) Count(text []byte) (tokens int64) {
	var pieces [batch][]byte
	var hashes [batch]uint64
	for len(text) > 0 {
		count := 0
		for ; count < batch && len(text) > 0; count++ {
			size := t.piece(wholeRunes(text, longestPiece))
			pieces[count], hashes[count], text = text[:size], xxhash.Sum64(text[:size]), text[size:]
		}
		// With no branch between these reads, the processor waits for all of their cache misses at once.
		for i, hash := range hashes[:count] {
			hashes[i] ^= t.ranks[hash%slots]
		}
		for i, piece := range pieces[:count] {
			if hashes[i]>>rankBits == 0 || t.rank(piece) != noRank {
				tokens++
			} else {
				tokens += t.merge(piece)
			}
		}
	}
	return tokens
}

func wholeRunes(text []byte, most int) []byte {
	if len(text) <= most {
		return text
	}
	end := most
	for end > most-utf8.UTFMax && !utf8.RuneStart(text[end]) {
		end--
	}
	return text[:end]
}

// merge joins the two neighbours that make the token of the lowest rank, again and again, and counts what is left.
func (t *Tokenizer) merge(piece []byte) int64 {
	// A join has its rank above the start of its left part, so the least is the first of the lowest.
	var room [longestPiece]uint32
	joins := room[:len(piece)]
	for i := range len(piece) - 1 {
		joins[i] = t.pairs[int(piece[i])<<8|int(piece[i+1])]<<8 | uint32(i)
	}
	joins[len(piece)-1] = noRank<<8 | uint32(len(piece)-1)
	rankAnew := func(i int) {
		start := uint8(joins[i])
		end := uint8(len(piece))
		rank := uint32(noRank)
		if i+2 < len(joins) {
			end = uint8(joins[i+2])
		}
		if i+1 < len(joins) {
			rank = t.rank(piece[start:end])
		}
		joins[i] = rank<<8 | uint32(start)
	}
	for least := slices.Min(joins); least>>8 != noRank; least = slices.Min(joins) {
		i := slices.Index(joins, least)
		joins = append(joins[:i+1], joins[i+2:]...)
		rankAnew(i)
		if i > 0 {
			rankAnew(i - 1)
		}
	}
	return int64(len(joins))
}
