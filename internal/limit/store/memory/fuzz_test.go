package memory

import (
	"hash/maphash"
	"testing"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/base/journal"
)

// FuzzSnapshot tries its input as a file, and as records with good checksums.
func FuzzSnapshot(f *testing.F) {
	records := binenc.Ints(binenc.Text(binenc.Ints(nil, 7, 0), "key"), 1<<50, 1, 2, 3, 4, 5, 1, 9, 9)
	f.Add(records)
	f.Add(journal.Frame{Stamp: 1, Records: records}.Encode())
	f.Fuzz(func(t *testing.T, content []byte) {
		for _, frames := range [][]byte{content, journal.Frame{Stamp: 1, Records: content}.Encode()} {
			first, second := &Store{seed: maphash.MakeSeed(), maxKeys: DefaultMaxKeys}, &Store{seed: maphash.MakeSeed(), maxKeys: DefaultMaxKeys}
			if journal.Decode(frames, "", func(f journal.Frame) bool { return first.decodeRecords(f.Records, f.Stamp) }) != nil {
				continue
			}
			var saved []byte
			for i := range first.shards {
				saved = first.shards[i].appendSlots(saved, func(*slot) bool { return true }, always)
			}
			if !second.decodeRecords(saved, 1) {
				t.Fatal("what was loaded cannot be saved and loaded again")
			}
		}
	})
}
