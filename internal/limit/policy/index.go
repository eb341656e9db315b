package policy

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/cespare/xxhash/v2"
)

// index finds the few items (limits, overrides or exemptions) whose conditions could hold for a
// request, however many items there are. Each item is indexed by the rarest part of one of its
// conditions.
type index struct {
	// unindexed has the items that are candidates for every request.
	unindexed []int32
	// indexed holds the numbers of all indexed items. Each probe's map points to ranges of it.
	indexed []int32
	size    int32
	// probes has, for each attribute, the parts of its value to look up.
	probes [][]probe
}

// probe looks up items by one part of an attribute's value.
type probe struct {
	part part
	// items maps the hash of the probed part to a range of index.indexed. The text itself is not
	// compared: a collision does no harm, since each candidate's conditions are then checked in
	// full.
	items map[uint64]run
}

// run is a range of index.indexed, including from and excluding to.
type run struct{ from, to int32 }

type partKind uint8

const (
	wholeValue partKind = iota
	nthSegment
	firstBytes
	lastBytes
	firstBits
)

// part selects a part of a value: all of it, path segment n, the first or last n bytes, or the
// first n bits of an address.
type part struct {
	kind partKind
	n    int
}

// indexKey says that a part of an attribute's value has a given text. A pattern's keys are true of
// every value that matches it.
type indexKey struct {
	attribute attribute
	part      part
	text      string
}

// scanLimit is the most items for which trying each one is quicker than using an index.
const scanLimit = 3

func newIndex[T any](items []T, conditionsOf func(T) conditions) (x index) {
	x.size = int32(len(items))
	shared := map[indexKey]int{}
	for _, item := range items {
		for _, c := range conditionsOf(item) {
			for i := range c.patterns {
				for _, f := range c.patterns[i].indexKeys(c.attribute) {
					shared[f]++
				}
			}
		}
	}
	byKey := map[indexKey][]int32{}
	for i, item := range items {
		keys := rarestKeys(conditionsOf(item), shared)
		if keys == nil || len(items) <= scanLimit {
			x.unindexed = append(x.unindexed, int32(i))
			continue
		}
		for _, f := range keys {
			byKey[f] = append(byKey[f], int32(i))
		}
	}
	for f, items := range byKey {
		x.add(f, items)
	}
	return x
}

// rarestKeys picks the most selective of the conditions, and returns one key for each of its
// patterns. shared counts the patterns that have each key. It returns nil if there is no condition.
func rarestKeys(cs conditions, shared map[indexKey]int) (best []indexKey) {
	var captured []attribute
	least := 0
	for _, c := range cs {
		// A captured attribute has no value until its path has matched.
		if slices.Contains(captured, c.attribute) {
			continue
		}
		var keys []indexKey
		most := 0
		for i := range c.patterns {
			byRarity := func(a, b indexKey) int { return shared[a] - shared[b] }
			f := slices.MinFunc(c.patterns[i].indexKeys(c.attribute), byRarity)
			keys = append(keys, f)
			most = max(most, shared[f])
			for _, piece := range c.patterns[i].pieces {
				if piece.kind == segment {
					captured = append(captured, piece.capture)
				}
			}
		}
		if best == nil || most < least {
			best = keys
			least = most
		}
	}
	return best
}

// indexKeys returns the keys by which the pattern could be indexed. Those that need the fewest
// probes come first.
func (p *pattern) indexKeys(a attribute) (indexKeys []indexKey) {
	if p.addresses.IsValid() {
		return []indexKey{{a, part{firstBits, p.addresses.Bits()}, string(p.addresses.Addr().AsSlice())}}
	}
	if p.pieces == nil {
		return []indexKey{{a, part{kind: wholeValue}, p.text}}
	}
	// Before a star, the segments have fixed positions.
	fixed, _, hasStar := strings.Cut(p.text, "*")
	segments := strings.Split(fixed, "/")
	if hasStar {
		segments = segments[:len(segments)-1]
	}
	for n, text := range segments {
		if text != "" && !strings.HasPrefix(text, "{") {
			indexKeys = append(indexKeys, indexKey{a, part{nthSegment, n}, text})
		}
	}
	first := p.pieces[0].text
	last := p.pieces[len(p.pieces)-1].text
	if first != "" || last == "" {
		indexKeys = append(indexKeys, indexKey{a, part{firstBytes, len(first)}, first})
	}
	if last != "" {
		indexKeys = append(indexKeys, indexKey{a, part{lastBytes, len(last)}, last})
	}
	return indexKeys
}

// add indexes the items under the key.
func (x *index) add(f indexKey, items []int32) {
	for len(x.probes) <= int(f.attribute) {
		x.probes = append(x.probes, nil)
	}
	i := slices.IndexFunc(x.probes[f.attribute], func(p probe) bool { return p.part == f.part })
	if i < 0 {
		i = len(x.probes[f.attribute])
		x.probes[f.attribute] = append(x.probes[f.attribute], probe{f.part, map[uint64]run{}})
	}
	runs := x.probes[f.attribute][i].items
	hash := xxhash.Sum64String(f.text)
	from := len(x.indexed)
	// If another text has the same hash, the new range includes that text's items too.
	earlier := runs[hash]
	x.indexed = append(x.indexed, x.indexed[earlier.from:earlier.to]...)
	x.indexed = append(x.indexed, items...)
	runs[hash] = run{int32(from), int32(len(x.indexed))}
}

// candidates returns, in ascending order, the numbers of the items whose conditions could hold. The
// result may use the buffer, and must not be modified.
func (x *index) candidates(r *request, captures []capture, buffer *[]int32) []int32 {
	if x.probes == nil {
		return x.unindexed
	}
	found := (*buffer)[:0]
	if r.hasUnread {
		// An item may be indexed by a value that could not be read, so every item is a candidate.
		for i := range x.size {
			found = append(found, i)
		}
		*buffer = found
		return found
	}
	found = append(found, x.unindexed...)
	for _, a := range r.present {
		found = x.lookUp(found, a, r.values[a].text, r.address)
	}
	for _, c := range captures {
		found = x.lookUp(found, c.attribute, c.text, r.address)
	}
	*buffer = found
	if len(found) > 1 {
		slices.Sort(found)
		return slices.Compact(found)
	}
	return found
}

// lookUp appends to found the items that are indexed by some part of the attribute's value.
func (x *index) lookUp(found []int32, a attribute, text string, address netip.Addr) []int32 {
	if int(a) >= len(x.probes) {
		return found
	}
	for _, p := range x.probes[a] {
		if hash, ok := p.part.hashIn(text, address); ok {
			r := p.items[hash]
			found = append(found, x.indexed[r.from:r.to]...)
		}
	}
	return found
}

// hashIn returns the hash of this part of a value. ok is false if the value has no such part.
func (p part) hashIn(text string, address netip.Addr) (hash uint64, ok bool) {
	switch {
	case p.kind == wholeValue:
	case p.kind == nthSegment:
		text = segmentAt(text, p.n)
	case p.kind == firstBits:
		network, err := address.Prefix(min(p.n, address.BitLen()))
		bytes := network.Addr().As16()
		return xxhash.Sum64(bytes[16-address.BitLen()/8:]), err == nil
	case p.n > len(text):
		return 0, false
	case p.kind == firstBytes:
		text = text[:p.n]
	default:
		text = text[len(text)-p.n:]
	}
	return xxhash.Sum64String(text), true
}

func segmentAt(text string, n int) string {
	for ; n > 0 && text != ""; n-- {
		_, text, _ = strings.Cut(text, "/")
	}
	text, _, _ = strings.Cut(text, "/")
	return text
}
