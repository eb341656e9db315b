package failover

import (
	"maps"
	"math/rand/v2"
	"testing"
)

func TestSeenShardHoldsWhatAMapWould(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	hashes := make([]uint64, 300)
	for i := range hashes {
		hashes[i] = random.Uint64()
		if i%2 == 0 {
			// These have their home in the last few cells, so their runs wrap around.
			hashes[i] |= 0xffff &^ (7 * seenShards)
		}
	}
	var shard seenShard
	want := map[uint64]cachedRemaining{}
	for now := range int64(20_000) {
		hash := hashes[random.IntN(len(hashes))]
		switch n := random.IntN(100); {
		case n < 60:
			want[hash] = cachedRemaining{left: now, until: now + 1 + random.Int64N(500)}
			shard.put(hash, want[hash])
		case n < 98:
			delete(want, hash)
			shard.forget(hash)
		default:
			then := now + random.Int64N(600)
			maps.DeleteFunc(want, func(_ uint64, entry cachedRemaining) bool { return entry.until <= then })
			shard.sweep(then)
		}
		if shard.used != len(want) {
			t.Fatalf("step %d: %d entries, want %d", now, shard.used, len(want))
		}
		for hash, entry := range want {
			if got := shard.find(hash); got == nil || *got != entry {
				t.Fatalf("step %d: got %v, want %v", now, got, entry)
			}
		}
	}
}

func TestAFullSeenShardKeepsTheEntriesThatEndLast(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var shard seenShard
	lasting := make([]uint64, 100)
	for i := range lasting {
		lasting[i] = random.Uint64()
		shard.put(lasting[i], cachedRemaining{until: 1e9})
	}
	for now := range int64(5 * seenPerShard) {
		shard.put(random.Uint64(), cachedRemaining{until: now + 1})
	}
	if shard.used != seenPerShard || len(shard.cells) != 2*seenPerShard {
		t.Errorf("%d entries in %d cells", shard.used, len(shard.cells))
	}
	for _, hash := range lasting {
		if shard.find(hash) == nil {
			t.Fatal("a flood of brief entries evicted a lasting one")
		}
	}
	shard.sweep(1e9)
	if shard.cells != nil {
		t.Errorf("an empty shard keeps %d cells", len(shard.cells))
	}
}
