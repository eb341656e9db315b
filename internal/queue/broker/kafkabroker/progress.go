package kafkabroker

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// maxMetadata is within Kafka's default limit for a commit's.
const maxMetadata = 4000

// run is the offsets from one up to, and without, another.
type run struct{ from, to int64 }

// progress is a partition's commit: its oldest record that is not settled, and those above it that are.
// Without those, one job that waits for a retry would have all after it run again by the next owner.
type progress struct {
	floor int64
	// metadata is their count, and then the lengths of open and settled runs in turn, as far as they fit.
	metadata string
}

func newProgress(floor int64, settled []run) progress {
	var lengths []byte
	count := int64(0)
	at := floor
	for _, r := range settled {
		count += r.to - r.from
		if len(lengths) < maxMetadata-64 {
			lengths = strconv.AppendInt(
				append(strconv.AppendInt(append(lengths, ' '), r.from-at, 10), ' '),
				r.to-r.from,
				10,
			)
			at = r.to
		}
	}
	return progress{floor, strconv.FormatInt(count, 10) + string(lengths)}
}

// read gives nothing for another program's commit.
func (p progress) read() (count int64, settled []run) {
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
		settled = append(settled, run{at + pair[0], at + pair[0] + pair[1]})
		at += pair[0] + pair[1]
	}
	return numbers[0], settled
}

func isIn(runs []run, offset int64) bool {
	i, _ := slices.BinarySearchFunc(runs, offset, func(r run, offset int64) int { return cmp.Compare(r.to, offset+1) })
	return i < len(runs) && runs[i].from <= offset
}

func (p *partition) progress() progress {
	edges := append(slices.Sorted(maps.Keys(p.open)), p.next)
	var settled []run
	for i, open := range edges[:len(edges)-1] {
		if open+1 < edges[i+1] {
			settled = append(settled, run{open + 1, edges[i+1]})
		}
	}
	for _, r := range p.inherited {
		if r.to > p.next {
			settled = append(settled, run{max(r.from, p.next), r.to})
		}
	}
	return newProgress(edges[0], settled)
}
