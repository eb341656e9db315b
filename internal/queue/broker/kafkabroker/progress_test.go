package kafkabroker

import (
	"math/rand/v2"
	"testing"
)

// Owners take turns at a partition, and each settles some of what it gets.
func TestNoOwnerSkipsWhatIsNotSettled(t *testing.T) {
	for seed := range uint64(100) {
		random, size := rand.New(rand.NewPCG(seed, 0)), []int64{50, 8000}[seed%10/9]
		isSettled, commit := map[int64]bool{}, progress{}
		for range 6 {
			p := &partition{inFlight: map[int64]*delivery{}}
			_, p.inherited = commit.decode()
			for offset, end := commit.floor, random.Int64N(size); offset < end; offset++ {
				p.next = offset + 1
				if isIn(p.inherited, offset) {
					continue
				}
				if isSettled[offset] && size == 50 {
					t.Fatalf("seed %d: %d is delivered again", seed, offset)
				}
				isSettled[offset] = isSettled[offset] || random.IntN(2) == 0
				if !isSettled[offset] {
					p.inFlight[offset] = nil
				}
			}
			if p.next > 0 {
				commit = p.progress()
			}
			_, settled := commit.decode()
			for offset := range size {
				if (offset < commit.floor || isIn(settled, offset)) && !isSettled[offset] || len(commit.metadata) > maxMetadata {
					t.Fatalf("seed %d: %d is lost by %v", seed, offset, commit)
				}
			}
		}
	}
	if got := newProgress(10, []offsetRange{{12, 15}, {20, 21}}).metadata; got != "4 2 3 5 1" {
		t.Errorf("the stored form has changed to %q", got)
	}
}
