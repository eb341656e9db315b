package hotkeys

import (
	"github.com/weirhq/weir/internal/base/reuse"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// slots is the size of a sketch. A key with more than 1/slots of a limit's samples is sure to
	// have a slot.
	slots = 64
	// maxTextSize is the longest key whose text is kept, in bytes.
	maxTextSize = 256
)

// sketch counts the heaviest keys by the Space-Saving algorithm: once all slots are taken, a new
// key takes the slot with the lowest count, and inherits that count.
type sketch []slot

type slot struct {
	key store.Key
	// text is the whole key, unless tooLong says that the key is longer than maxTextSize.
	text    []byte
	tooLong bool
	// count estimates the key's decisions. Of that, inherited came from the slot's previous key.
	count, inherited int64
	// denied estimates the key's denials, and samples counts its samples, since it got the slot.
	denied, samples int64
	slack           int64
}

// add counts one sample of a key, and returns the key's slot.
func (s *sketch) add(text []byte, weight int64, denied bool) *slot {
	found := s.slotFor(text)
	found.count += weight
	found.samples++
	if denied {
		found.denied += weight
	}
	return found
}

// slotFor returns the key's slot, and assigns a slot to a key that has none.
func (s *sketch) slotFor(text []byte) *slot {
	var key store.Key
	key.Set(text)
	var least *slot
	for i := range *s {
		next := &(*s)[i]
		if next.key == key {
			return next
		}
		if least == nil || next.count < least.count {
			least = next
		}
	}
	if len(*s) < slots {
		least = reuse.Next((*[]slot)(s))
		least.count = 0
	}
	*least = slot{
		key:       key,
		count:     least.count,
		inherited: least.count,
		tooLong:   len(text) > maxTextSize,
		text:      least.text[:0],
	}
	if !least.tooLong {
		least.text = append(least.text, text...)
	}
	return least
}
