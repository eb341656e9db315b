package llm

import "bytes"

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
}

// NewStream can hide the chunk of usage, from a client that did not ask for it. It then passes each event when that is whole.
func (t *Tokenizer) NewStream(hidesUsage bool) *Stream {
	return &Stream{Meter: t.NewMeter(), hidesUsage: hidesUsage}
}

// IsEnding says that usage is likely to come next.
func (s *Stream) IsEnding() bool { return s.isEnding }

// HasEnded says that the last event has come.
func (s *Stream) HasEnded() bool { return s.hasEnded }

// Pass gives what the client may have now, which lasts until the next call.
func (s *Stream) Pass(chunk []byte) []byte {
	s.out = emptied(s.out)
	for rest := chunk; len(rest) > 0; {
		if s.afterCR && rest[0] == '\n' && len(s.held) == 0 && !s.isTooLong {
			if s.afterCR, rest = false, rest[1:]; s.hidesUsage && !s.wasHidden {
				s.out = append(s.out, '\n')
			}
			continue
		}
		size, isWhole := s.untilBlankLine(rest)
		s.held, rest = append(s.held, rest[:size]...), rest[size:]
		if s.isTooLong = s.isTooLong || len(s.held) > maxEvent; isWhole || s.isTooLong {
			s.release()
			s.isTooLong = s.isTooLong && !isWhole
		}
	}
	if !s.hidesUsage {
		return chunk
	}
	return s.out
}

// End gives what is left of a stream that stops within an event.
func (s *Stream) End() []byte {
	s.out = s.out[:0]
	s.release()
	return s.out
}

func (s *Stream) untilBlankLine(b []byte) (size int, found bool) {
	for i, c := range b {
		wasInLine, wasCR := s.inLine, s.afterCR
		if s.inLine, s.afterCR = c != '\r' && c != '\n', c == '\r'; !s.inLine && !wasInLine && (c == '\r' || !wasCR) {
			return i + 1, true
		}
	}
	return len(b), false
}

func (s *Stream) release() {
	isOnlyUsage := !s.isTooLong && s.readEvent(dataOf(s.held))
	if s.wasHidden = isOnlyUsage && s.hidesUsage; s.hidesUsage && !isOnlyUsage {
		s.out = append(s.out, s.held...)
	}
	s.held = emptied(s.held)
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
	for event = bytes.TrimPrefix(event, []byte("\ufeff")); len(event) > 0; {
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
				data, isCopy = bytes.Clone(data), true
			}
			data = append(append(data, '\n'), value...)
		}
	}
	return data
}
