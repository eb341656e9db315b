package llm

import (
	"bytes"

	"github.com/weirhq/weir/internal/base/utf8text"
)

const (
	// maxEvent is the size of the largest event that is metered. A larger event is passed on
	// unread.
	maxEvent = MaxBody
	// keptBuffer is the capacity of the largest buffer that a stream keeps between events.
	keptBuffer = 16 << 10
)

// Stream meters server-sent events while they are relayed to a client, however their bytes are
// split into chunks. It is not safe for concurrent use.
type Stream struct {
	*Meter
	hidesUsage bool
	// held is the part of the current event that has arrived so far.
	held []byte
	// out is the buffer that Pass and End return.
	out []byte
	// inLine is true if the last byte was not a line ending, and afterCR if it was a carriage
	// return.
	inLine, afterCR bool
	// wasHidden is true if the last event was withheld from the client. If that event ended in a
	// carriage return, a line feed that follows belongs to it and is withheld too.
	wasHidden bool
	// isTooLong is true if the current event has exceeded maxEvent.
	isTooLong bool
	// sent is how many bytes of held have already been passed on, because they do not look like an
	// event.
	sent    int
	hasData bool
}

// NewStream returns a Stream for one response. If hidesUsage is true, it withholds any event that
// carries only usage, for a client that did not ask for one.
func (t *Tokenizer) NewStream(hidesUsage bool) *Stream {
	return &Stream{Meter: t.NewMeter(), hidesUsage: hidesUsage}
}

// IsEnding reports whether the model has stopped generating, so that a usage report is likely to
// come next.
func (s *Stream) IsEnding() bool { return s.isEnding }

// IsForeign reports whether data has arrived, and none of it had the shape of a known API.
func (s *Stream) IsForeign() bool {
	return (s.hasData || s.sent > 0) && !s.isKnownFormat && !s.hasText && !s.hasFailed
}

// HasEnded reports whether the stream's last event has arrived.
func (s *Stream) HasEnded() bool { return s.hasEnded }

// Pass takes the next chunk from the provider, and returns the bytes that may be sent to the client
// now. The result is valid until the next call. An event is held back until it is complete, so the
// meter has always read what the client sees.
func (s *Stream) Pass(chunk []byte) []byte {
	s.out = resetBuffer(s.out)
	for rest := chunk; len(rest) > 0; {
		if s.afterCR && rest[0] == '\n' && len(s.held) == 0 && !s.isTooLong {
			s.afterCR = false
			rest = rest[1:]
			if !s.wasHidden {
				s.out = append(s.out, '\n')
			}
			continue
		}
		size, isWhole := s.untilBlankLine(rest)
		s.held = append(s.held, rest[:size]...)
		rest = rest[size:]
		s.isTooLong = s.isTooLong || len(s.held) > maxEvent
		if isWhole || s.isTooLong {
			s.release()
			s.isTooLong = s.isTooLong && !isWhole
		}
	}
	if !mayBeEvent(s.held) {
		s.out = append(s.out, s.held[s.sent:]...)
		s.sent = len(s.held)
	}
	return s.out
}

// mayBeEvent reports whether b could be the start of a server-sent event. Other bytes must not be
// held back, since a stream in another format, such as JSON lines, may never have the blank line
// that ends an event.
func mayBeEvent(b []byte) bool {
	for _, start := range [...]string{"data", "event", "id", "retry", ":", utf8text.BOM} {
		size := min(len(b), len(start))
		if string(b[:size]) == start[:size] {
			return true
		}
	}
	return false
}

// End meters and returns the bytes that are still held back. Call it when the provider's stream has
// ended, which may be in the middle of an event.
func (s *Stream) End() []byte {
	s.out = s.out[:0]
	s.release()
	return s.out
}

// untilBlankLine returns how many bytes of b belong to the current event, and whether they end it
// with a blank line.
func (s *Stream) untilBlankLine(b []byte) (size int, found bool) {
	for i, c := range b {
		wasInLine := s.inLine
		wasCR := s.afterCR
		s.inLine = c != '\r' && c != '\n'
		s.afterCR = c == '\r'
		if !s.inLine && !wasInLine && (c == '\r' || !wasCR) {
			return i + 1, true
		}
	}
	return len(b), false
}

// release meters the held event, and appends it to s.out unless it is to be hidden.
func (s *Stream) release() {
	data := dataOf(s.held)
	s.hasData = s.hasData || len(data) > 0 || s.sent > 0
	isOnlyUsage := !s.isTooLong && s.readEvent(data)
	s.wasHidden = isOnlyUsage && s.hidesUsage && mayBeEvent(s.held)
	if !s.wasHidden {
		s.out = append(s.out, s.held[s.sent:]...)
	}
	s.held = resetBuffer(s.held)
	s.sent = 0
}

// resetBuffer returns b emptied for reuse, or nil if b is too large to keep.
func resetBuffer(b []byte) []byte {
	if cap(b) > keptBuffer {
		return nil
	}
	return b[:0]
}

// dataOf returns the joined data lines of an event. It copies only if there are several.
func dataOf(event []byte) (data []byte) {
	isCopy := false
	event = utf8text.TrimBOM(event)
	for len(event) > 0 {
		line := event
		if end := bytes.IndexAny(event, "\r\n"); end >= 0 {
			line = event[:end]
		}
		event = event[min(len(line)+1, len(event)):]
		value, isData := bytes.CutPrefix(line, []byte("data:"))
		switch {
		case !isData:
		case data == nil:
			data = bytes.TrimPrefix(value, []byte(" "))
		default:
			if !isCopy {
				data = bytes.Clone(data)
				isCopy = true
			}
			data = append(data, '\n')
			data = append(data, value...)
		}
	}
	return data
}
