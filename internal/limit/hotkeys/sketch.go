package hotkeys

import (
	"github.com/weirhq/weir/internal/base/reuse"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// Any key with more than one in this many of a limit's samples has a slot.
	slots       = 64
	maxTextSize = 256
)

// sketch is the Space-Saving algorithm: a new key takes the slot with the lowest
// count, and inherits that count.
type sketch []slot

type slot struct {
	key                                 store.Key
	tooLong                             bool
	count, inherited, denied, sightings int64
	slack                               int64
	text                                []byte
}

func (s *sketch) add(text []byte, weight int64, denied bool) *slot {
	found := s.slotFor(text)
	found.count = found.count + weight
	found.sightings = found.sightings + 1
	if denied {
		found.denied += weight
	}
	return found
}

func (s *sketch) slotFor(text []byte) *slot {
	var key store.Key
	key.Set(text)
	var least *slot
	for i := range *s {
		if next := &(*s)[i]; next.key == key {
			return next
		} else if least == nil || next.count < least.count {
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
