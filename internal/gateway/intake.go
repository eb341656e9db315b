package gateway

import (
	"errors"
	"io"
	"sync/atomic"
)

const (
	// maxIntake bounds the bytes of the prompts that a node has in memory, from their first byte
	// until their answers begin.
	maxIntake = 512 << 20
	// smallIntake is the room above that which only small prompts may take.
	smallIntake = 128 << 20
)

var errIntakeFull = errors.New("too many prompts are in memory")

// intake counts a body's bytes as they arrive, so that merely stating a length takes nothing from others.
type intake struct {
	io.Reader
	all  *atomic.Int64
	mine int64
}

func (i *intake) Read(b []byte) (int, error) {
	n, err := i.Reader.Read(b)
	if full := i.add(int64(n), maxIntake); full != nil {
		return n, full
	}
	return n, err
}

// add counts the bytes in any case, and fails if all prompts then have more than most.
func (i *intake) add(size, most int64) error {
	i.mine += size
	if i.all.Add(size) > most {
		return errIntakeFull
	}
	return nil
}

// release may be called more than once.
func (i *intake) release() {
	i.all.Add(-i.mine)
	i.mine = 0
}
