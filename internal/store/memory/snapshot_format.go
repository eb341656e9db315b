package memory

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"

	"github.com/weirhq/weir/internal/algorithm"
	"github.com/weirhq/weir/internal/pack"
	"github.com/weirhq/weir/internal/store"
)

// After the header come frames: the records' length and the clock (8 bytes
// each), the CRC-32 of those, that of the records, and the records. A later
// record of a counter replaces an earlier one.
const (
	snapshotHeader  = "weir counters 1\n"
	frameHeaderSize = 24
)

func frame(now int64, records []byte) []byte {
	b := make([]byte, 0, frameHeaderSize+len(records))
	b = binary.LittleEndian.AppendUint64(b, uint64(len(records)))
	b = binary.LittleEndian.AppendUint64(b, uint64(now))
	b = binary.LittleEndian.AppendUint32(b, crc32.ChecksumIEEE(b))
	b = binary.LittleEndian.AppendUint32(b, crc32.ChecksumIEEE(records))
	return append(b, records...)
}

const (
	always        = false
	onlyIfUnsaved = true
)

// appendSlots encodes the chosen slots and marks them saved.
func (sh *shard) appendSlots(b []byte, chosen func(*slot) bool, skipSavedShard bool) []byte {
	sh.Lock()
	defer sh.Unlock()
	if skipSavedShard && !sh.unsaved {
		return b
	}
	sh.unsaved = false
	var c algorithm.Counter
	for i := range sh.slots {
		s := &sh.slots[i]
		if !chosen(s) {
			sh.unsaved = sh.unsaved || s.flags&flagUnsaved != 0
			continue
		}
		s.flags &^= flagUnsaved
		sh.load(s, &c)
		b = pack.Ints(b, int64(s.table), int64(s.flags))
		b = pack.Text(b, s.key.Bytes())
		b = pack.Ints(b, c.State[:]...)
		b = pack.Ints(b, int64(len(c.Entries)))
		for _, entry := range c.Entries {
			b = pack.Ints(b, entry.At, entry.Value)
		}
	}
	return b
}

// decodeSnapshot forgives only a last frame that a crash left unfinished.
func (s *Store) decodeSnapshot(file []byte) (savedAt int64, err error) {
	data, ok := bytes.CutPrefix(file, []byte(snapshotHeader))
	if !ok {
		return 0, errors.New("it is not a counter snapshot that this version can read")
	}
	for len(data) >= frameHeaderSize {
		damaged := fmt.Errorf("it is damaged at byte %d", len(file)-len(data))
		header, rest := data[:frameHeaderSize], data[frameHeaderSize:]
		if crc32.ChecksumIEEE(header[:16]) != binary.LittleEndian.Uint32(header[16:]) {
			if len(bytes.Trim(data, "\x00")) == 0 {
				break // a power cut can leave a file longer than what was written
			}
			return 0, damaged
		}
		size := binary.LittleEndian.Uint64(header)
		if size > uint64(len(rest)) {
			break
		}
		records := rest[:size]
		data = rest[size:]
		if crc32.ChecksumIEEE(records) != binary.LittleEndian.Uint32(header[20:]) {
			if len(data) == 0 && bytes.HasSuffix(records, make([]byte, 16)) {
				break
			}
			return 0, damaged
		}
		savedAt = int64(binary.LittleEndian.Uint64(header[8:]))
		if !s.decodeRecords(records, savedAt) {
			return 0, damaged
		}
	}
	return savedAt, nil
}

func (s *Store) decodeRecords(records []byte, savedAt int64) bool {
	for r := pack.NewReader(records); r.More(); {
		table, flags := uint64(r.Int()), r.Int()
		var key store.Key
		var c, old algorithm.Counter
		keyOK := key.Restore(r.Text())
		for i := range c.State {
			c.State[i] = r.Int()
		}
		for range r.Count() {
			c.Entries = append(c.Entries, algorithm.Entry{At: r.Int(), Value: r.Int()})
		}
		if r.Failed() || !keyOK || pool(flags>>1) >= poolCount {
			return false
		}
		p := s.locate(table, &key)
		s.keep(&p, s.load(&p, &old), &c, savedAt, pool(flags>>1))
	}
	return true
}
