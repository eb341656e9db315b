package llmproxy

import (
	"errors"
	"io"
	"sync/atomic"
)

const (
	// MaxPromptBytes bounds the request bodies that a node has in memory. Each counts from its
	// first byte until its response begins.
	MaxPromptBytes = 512 << 20
	// smallPromptBytes is the room above MaxPromptBytes that only small bodies may take.
	smallPromptBytes = 128 << 20
)

var errIntakeFull = errors.New("too many prompts are in memory")

// intake adds one body's bytes to the node's total as they arrive, so that merely stating a length
// takes no room from other requests.
type intake struct {
	body  io.Reader
	total *atomic.Int64
	own   int64
}

func (i *intake) Read(into []byte) (int, error) {
	n, err := i.body.Read(into)
	if full := i.add(int64(n), MaxPromptBytes); full != nil {
		return n, full
	}
	return n, err
}

// add adds size bytes to the node's total, and fails if the total is then above limit. The bytes
// stay counted even then.
func (i *intake) add(size, limit int64) error {
	i.own += size
	if i.total.Add(size) > limit {
		return errIntakeFull
	}
	return nil
}

// release takes the body's bytes out of the total. It may be called more than once.
func (i *intake) release() {
	i.total.Add(-i.own)
	i.own = 0
}
