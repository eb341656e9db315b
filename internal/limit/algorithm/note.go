package algorithm

import "encoding/binary"

// noteWait returns 0 if the note (a stored, versioned text) has the version that the rule expects,
// and otherwise Never.
func (r *Rule) noteWait(s *State) int64 {
	if s[version] != r.Limit {
		return Never
	}
	return 0
}

// noteTake writes the rule's text to the note. The new version comes from the clock, so that no
// version is used again after a note is lost.
func (r *Rule) noteTake(c *Counter, now int64) {
	*c = Counter{
		State: State{expires: now + r.Period, version: max(c.State[version]+1, now), textSize: int64(len(r.Text))},
	}
	for text := r.Text; text != ""; {
		var piece [16]byte
		text = text[copy(piece[:], text):]
		c.Entries = append(c.Entries, Entry{
			At:    int64(binary.LittleEndian.Uint64(piece[:])),
			Value: int64(binary.LittleEndian.Uint64(piece[8:])),
		})
	}
}

// NoteText returns the text of the note that the counter holds. The counter must be a note or
// unused.
func (c *Counter) NoteText() string {
	var text []byte
	for _, e := range c.Entries {
		text = binary.LittleEndian.AppendUint64(text, uint64(e.At))
		text = binary.LittleEndian.AppendUint64(text, uint64(e.Value))
	}
	return string(text[:c.State[textSize]])
}
