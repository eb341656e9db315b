package llm

import (
	"bytes"

	"github.com/weirhq/weir/internal/base/utf8text"
)

const (
	// maxEvent is the largest that is read. A larger one passes unread.
	maxEvent = MaxBody
	// keptBuffer is the most room that a stream keeps between events.
	keptBuffer = 16 << 10
)

// Stream meters server-sent events as they pass, however their bytes are split.
type Stream struct {
	*Meter
	hidesUsage bool
	// held is the event so far, and out what may be passed on.
	held, out []byte
	// inLine and afterCR describe the last byte. wasHidden is of the last event, to whose end a line feed may yet belong.
	inLine, afterCR, wasHidden, isTooLong bool
	// sent is how much of held has been passed on, since it is not an event.
	sent    int
	hasData bool
}

// NewStream can hide the chunk of usage, from a client that did not ask for it.
func (t *Tokenizer) NewStream(hidesUsage bool) *Stream {
	return &Stream{Meter: t.NewMeter(), hidesUsage: hidesUsage}
}

// IsEnding says that usage is likely to come next.
func (s *Stream) IsEnding() bool { return s.isEnding }

// IsForeign reports whether data has come, and none of it had the shape of one of the APIs.
func (s *Stream) IsForeign() bool {
	return (s.hasData || s.sent > 0) && !s.isFamiliar && !s.hasText && !s.hasFailed
}

// HasEnded says that the last event has come.
func (s *Stream) HasEnded() bool { return s.hasEnded }

// Pass gives what the client may have now, which lasts until the next call. It holds an event
// back until that is whole, so the meter has always read what the client sees.
func (s *Stream) Pass(chunk []byte) []byte {
	s.out = emptied(s.out)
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

// mayBeEvent reports whether the bytes start as an event does, as far as they go. A stream in
// another format, such as lines of JSON, may never have the blank line that ends one.
func mayBeEvent(b []byte) bool {
	for _, start := range [...]string{"data", "event", "id", "retry", ":", utf8text.BOM} {
		size := min(len(b), len(start))
		if string(b[:size]) == start[:size] {
			return true
		}
	}
	return false
}

// End gives what is left of a stream that stops within an event.
func (s *Stream) End() []byte {
	s.out = s.out[:0]
	s.release()
	return s.out
}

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

func (s *Stream) release() {
	data := dataOf(s.held)
	s.hasData = s.hasData || len(data) > 0 || s.sent > 0
	isOnlyUsage := !s.isTooLong && s.readEvent(data)
	s.wasHidden = isOnlyUsage && s.hidesUsage && mayBeEvent(s.held)
	if !s.wasHidden {
		s.out = append(s.out, s.held[s.sent:]...)
	}
	s.held = emptied(s.held)
	s.sent = 0
}

func emptied(b []byte) []byte {
	if cap(b) > keptBuffer {
		return nil
	}
	return b[:0]
}

// dataOf joins an event's lines of data. It copies only if there are several.
func dataOf(event []byte) (data []byte) {
	isCopy := false
	event = utf8text.TrimBOM(event)
	for len(event) > 0 {
		line := event
		if end := bytes.IndexAny(event, "\r\n"); end >= 0 {
			line = event[:end]
		}
		event = event[min(len(line)+1, len(event)):]
		switch value, isData := bytes.CutPrefix(line, []byte("data:")); {
		case !isData:
		case data == nil:
			data = bytes.TrimPrefix(value, []byte(" "))
		default:
			if !isCopy {
				data = bytes.Clone(data)
				isCopy = true
			}
			data = append(append(data, '\n'), value...)
		}
	}
	return data
}
