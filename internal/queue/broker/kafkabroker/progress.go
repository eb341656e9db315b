package kafkabroker

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// maxMetadata bounds a commit's metadata, in bytes. It is below Kafka's default limit.
const maxMetadata = 4000

// offsetRange is the half-open range of offsets [from, to).
type offsetRange struct{ from, to int64 }

// progress is what a receiver commits for a partition: the oldest unacknowledged offset, and the
// ranges above it that are acknowledged. Without the ranges, one job that waits for a retry would
// make the partition's next owner repeat every job after it.
type progress struct {
	// floor is the offset of the oldest unacknowledged record.
	floor int64
	// metadata is a stored format: the number of acknowledged records above the offset floor, and
	// then the lengths of the unacknowledged and acknowledged ranges in turn, as many as fit.
	metadata string
}

// newProgress encodes the oldest unacknowledged offset and the acknowledged ranges above it, which
// must be in order.
func newProgress(floor int64, acked []offsetRange) progress {
	var lengths []byte
	count := int64(0)
	at := floor
	for _, r := range acked {
		count += r.to - r.from
		if len(lengths) < maxMetadata-64 {
			lengths = append(lengths, ' ')
			lengths = strconv.AppendInt(lengths, r.from-at, 10)
			lengths = append(lengths, ' ')
			lengths = strconv.AppendInt(lengths, r.to-r.from, 10)
			at = r.to
		}
	}
	return progress{floor, strconv.FormatInt(count, 10) + string(lengths)}
}

// decode returns the number of acknowledged records above the oldest unacknowledged one, and their
// ranges. It returns nothing for metadata in another format, such as another program's.
func (p progress) decode() (count int64, acked []offsetRange) {
	var numbers []int64
	for word := range strings.FieldsSeq(p.metadata) {
		n, err := strconv.ParseUint(word, 10, 52)
		if err != nil {
			return 0, nil
		}
		numbers = append(numbers, int64(n))
	}
	if len(numbers)%2 == 0 {
		return 0, nil
	}
	at := p.floor
	for pair := range slices.Chunk(numbers[1:], 2) {
		acked = append(acked, offsetRange{at + pair[0], at + pair[0] + pair[1]})
		at += pair[0] + pair[1]
	}
	return numbers[0], acked
}

// isIn reports whether one of the sorted ranges contains the offset.
func isIn(ranges []offsetRange, offset int64) bool {
	byEnd := func(r offsetRange, offset int64) int { return cmp.Compare(r.to, offset+1) }
	i, _ := slices.BinarySearchFunc(ranges, offset, byEnd)
	return i < len(ranges) && ranges[i].from <= offset
}

// progress returns the partition's current progress, including what earlier owners acknowledged
// beyond the records read so far.
func (p *partition) progress() progress {
	edges := append(slices.Sorted(maps.Keys(p.inFlight)), p.next)
	var acked []offsetRange
	for i, open := range edges[:len(edges)-1] {
		if open+1 < edges[i+1] {
			acked = append(acked, offsetRange{open + 1, edges[i+1]})
		}
	}
	for _, r := range p.inherited {
		if r.to > p.next {
			acked = append(acked, offsetRange{max(r.from, p.next), r.to})
		}
	}
	return newProgress(edges[0], acked)
}
