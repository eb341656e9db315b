package redis

import (
	"encoding/binary"

	"github.com/weirhq/weir/internal/limit/algorithm"
)

// The scripts pack each number in 7 bytes, little-endian, and a receipt as four such numbers.
const (
	numberSize  = 7
	receiptSize = 4 * numberSize
)

func appendNumbers(b []byte, numbers ...int64) []byte {
	for _, n := range numbers {
		b = binary.LittleEndian.AppendUint64(b, uint64(n))[:len(b)+numberSize]
	}
	return b
}

// numberAt returns the packed number at index i.
func numberAt[T string | []byte](packed T, i int) int64 {
	var b [8]byte
	copy(b[:numberSize], packed[i*numberSize:])
	return int64(binary.LittleEndian.Uint64(b[:]))
}

func packReceipts(receipts []algorithm.Receipt) string {
	var b []byte
	for _, r := range receipts {
		b = appendNumbers(b, r.At, r.Cost, r.Mark, r.Refunded)
	}
	return string(b)
}

// appendReceipts appends the receipts that packReceipts or the script packed.
func appendReceipts(receipts []algorithm.Receipt, packed string) []algorithm.Receipt {
	for ; len(packed) >= receiptSize; packed = packed[receiptSize:] {
		receipts = append(receipts, algorithm.Receipt{
			At:       numberAt(packed, 0),
			Cost:     numberAt(packed, 1),
			Mark:     numberAt(packed, 2),
			Refunded: numberAt(packed, 3),
		})
	}
	return receipts
}
