package redis

import (
	"encoding/binary"

	"github.com/weirhq/weir/internal/algorithm"
)

// Receipts are packed as tickets.lua has them.
const (
	numberSize  = 7
	receiptSize = 4 * numberSize
)

func packReceipts(receipts []algorithm.Receipt) string {
	var b []byte
	for _, r := range receipts {
		for _, n := range [...]int64{r.At, r.Cost, r.Mark, r.Refunded} {
			b = binary.LittleEndian.AppendUint64(b, uint64(n))[:len(b)+numberSize]
		}
	}
	return string(b)
}

func appendReceipts(receipts []algorithm.Receipt, packed string) []algorithm.Receipt {
	number := func(i int) int64 {
		var b [8]byte
		copy(b[:numberSize], packed[i*numberSize:])
		return int64(binary.LittleEndian.Uint64(b[:]))
	}
	for ; len(packed) >= receiptSize; packed = packed[receiptSize:] {
		receipts = append(receipts, algorithm.Receipt{At: number(0), Cost: number(1), Mark: number(2), Refunded: number(3)})
	}
	return receipts
}
