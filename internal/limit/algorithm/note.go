package algorithm

import "encoding/binary"

func (r *Rule) noteWait(s *State) int64 {
	if s[version] != r.Limit {
		return Never
	}
	return 0
}

// noteTake takes the version from the clock, so that none comes back after a note is lost.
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

// NoteText is the text of a note.
func (c *Counter) NoteText() string {
	var text []byte
	for _, e := range c.Entries {
		text = binary.LittleEndian.AppendUint64(text, uint64(e.At))
		text = binary.LittleEndian.AppendUint64(text, uint64(e.Value))
	}
	return string(text[:c.State[textSize]])
}
