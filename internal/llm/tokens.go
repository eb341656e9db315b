package llm

import (
	"slices"
	"unicode/utf8"

	"github.com/cespare/xxhash/v2"
	"github.com/tiktoken-go/tokenizer/codec"
)

const (
	// longestPiece is the length of the longest token, in bytes. A longer word or run of symbols is
	// cut there, which keeps the time for counting linear.
	longestPiece = 128
	// rankBits is the number of bits in a rank, which is a token's number in the vocabulary.
	rankBits = 18
	// noRank is the rank of bytes that are not a token.
	noRank = 1<<rankBits - 1
	// slots is the size of the hash table of ranks.
	slots = 1 << 19
	// batch is the number of words and runs of symbols that Count looks up together.
	batch = 32
)

// Tokenizer counts tokens with the o200k_base encoding. It is safe for concurrent use.
//
// It takes only the vocabulary from the tiktoken library, whose own counting would add too much
// latency before a call's first token. A test checks that both give the same counts.
type Tokenizer struct {
	// ranks is a hash table with linear probing. A slot holds the upper bits of a token's hash,
	// with the token's rank in the low bits, or is 0 if empty.
	ranks [slots]uint64
	// pairs holds the rank of every sequence of two bytes.
	pairs [1 << 16]uint32
	// ascii holds the class of every ASCII character.
	ascii [utf8.RuneSelf]class
}

// NewTokenizer builds a Tokenizer, which takes about a tenth of a second. Create one and share it.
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

// rank returns a token's rank, or noRank if the bytes are not a token.
func (t *Tokenizer) rank(token []byte) uint32 {
	hash := xxhash.Sum64(token)
	for slot := hash % slots; t.ranks[slot] != 0; slot = (slot + 1) % slots {
		if (t.ranks[slot]^hash)>>rankBits == 0 {
			return uint32(t.ranks[slot] & noRank)
		}
	}
	return noRank
}

// Count returns the number of tokens in text. It does not allocate.
func (t *Tokenizer) Count(text []byte) (tokens int64) {
	var pieces [batch][]byte
	var hashes [batch]uint64
	for len(text) > 0 {
		count := 0
		for ; count < batch && len(text) > 0; count++ {
			size := t.piece(wholeRunes(text, longestPiece))
			pieces[count] = text[:size]
			hashes[count] = xxhash.Sum64(text[:size])
			text = text[size:]
		}
		// With no branch between these reads, the processor waits for all of their cache misses at
		// once.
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

// wholeRunes returns a prefix of text that has at most most bytes and does not split a character.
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

// merge returns the number of tokens in a piece, by byte-pair encoding: it repeatedly joins the two
// neighbouring parts that form the token of the lowest rank, and counts the parts that remain.
func (t *Tokenizer) merge(piece []byte) int64 {
	// Each part of the piece has one element in joins. The upper bits are the rank of the part
	// joined with its right neighbour, and the low byte is the part's start. The smallest element
	// is therefore the leftmost join of the lowest rank.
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
