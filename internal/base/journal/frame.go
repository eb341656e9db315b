package journal

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
)

// A file is its header, and then frames. A frame has the length of its records and a
// stamp (8 bytes each), the CRC-32 of those, the CRC-32 of the records, and the records.
const (
	frameHeaderSize = 24
	// headCheckedSize is where the first CRC-32 ends.
	headCheckedSize = 20
	// leastTornZeros tells a torn frame from a damaged one whose records happen to end in zeros.
	leastTornZeros = 16
)

// Frame is records that are read back all together, or not at all.
type Frame struct {
	// Stamp is the writer's to choose, and is usually its clock.
	Stamp   int64
	Records []byte
}

// Encode gives the frame as it stands in a file.
func (f Frame) Encode() []byte {
	b := make([]byte, 0, frameHeaderSize+len(f.Records))
	b = binary.LittleEndian.AppendUint64(b, uint64(len(f.Records)))
	b = binary.LittleEndian.AppendUint64(b, uint64(f.Stamp))
	b = binary.LittleEndian.AppendUint32(b, crc32.ChecksumIEEE(b))
	b = binary.LittleEndian.AppendUint32(b, crc32.ChecksumIEEE(f.Records))
	return append(b, f.Records...)
}

// Decode gives each frame of a file's content to read, which reports whether it understood
// the records. Decode forgives only an end that a crash left unfinished.
func Decode(content []byte, header string, read func(Frame) bool) error {
	data, ok := bytes.CutPrefix(content, []byte(header))
	if !ok {
		return fmt.Errorf("it does not start with %q, so this version cannot read it", header)
	}
	// A power cut can leave a file longer than what was written, with zeros from any point on.
	zeros := len(data) - len(bytes.TrimRight(data, "\x00"))
	for len(data) >= frameHeaderSize {
		damaged := fmt.Errorf("it is damaged at byte %d", len(content)-len(data))
		head := data[:frameHeaderSize]
		rest := data[frameHeaderSize:]
		if crc32.ChecksumIEEE(head[:16]) != binary.LittleEndian.Uint32(head[16:]) {
			if zeros > len(data)-headCheckedSize {
				return nil
			}
			return damaged
		}
		size := binary.LittleEndian.Uint64(head)
		if size > uint64(len(rest)) {
			return nil
		}
		records := rest[:size]
		data = rest[size:]
		if crc32.ChecksumIEEE(records) != binary.LittleEndian.Uint32(head[20:]) {
			if zeros > len(data) && zeros >= leastTornZeros {
				return nil
			}
			return damaged
		}
		if !read(Frame{int64(binary.LittleEndian.Uint64(head[8:])), records}) {
			return damaged
		}
	}
	return nil
}
