package journal

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
)

// A file is a header followed by frames. A frame holds, in order: the length of its records (8
// bytes), Frame.Stamp (8 bytes), the CRC-32 of those 16 bytes, the CRC-32 of the records, and the
// records.
const (
	frameHeaderSize = 24
	// headCheckedSize is the offset in a frame at which the first CRC-32 ends.
	headCheckedSize = 20
	// minTornZeros is how many trailing zeros mark a frame as an unfinished write. With fewer, it
	// is taken for a damaged frame whose records happen to end in zeros.
	minTornZeros = 16
)

// Frame is the unit of atomic writing: its records are read back either all together or not at all.
type Frame struct {
	// Stamp is any number that the writer chooses, usually the time of the write.
	Stamp   int64
	Records []byte
}

// Encode returns the frame's bytes as they are stored in a file.
func (f Frame) Encode() []byte {
	b := make([]byte, 0, frameHeaderSize+len(f.Records))
	b = binary.LittleEndian.AppendUint64(b, uint64(len(f.Records)))
	b = binary.LittleEndian.AppendUint64(b, uint64(f.Stamp))
	b = binary.LittleEndian.AppendUint32(b, crc32.ChecksumIEEE(b))
	b = binary.LittleEndian.AppendUint32(b, crc32.ChecksumIEEE(f.Records))
	return append(b, f.Records...)
}

// Decode calls read for each frame in content, which must start with header. The read function
// reports whether it understood the records. Decode ignores a last frame that a crash left
// unfinished. It returns an error for any other damage, and if read returns false.
func Decode(content []byte, header string, read func(Frame) bool) error {
	data, ok := bytes.CutPrefix(content, []byte(header))
	if !ok {
		return fmt.Errorf("it does not start with %q, so this version cannot read it", header)
	}
	// A power cut can leave a file longer than what was written, with zeros from any point on.
	// A bad checksum is forgiven if these trailing zeros reach into the bytes that it covers.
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
			if zeros > len(data) && zeros >= minTornZeros {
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
