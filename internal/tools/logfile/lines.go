package logfile

import (
	"bufio"
	"bytes"
	"errors"
	"io"

	"github.com/weirhq/weir/internal/base/utf8text"
)

var (
	errLineTooLong = errors.New("it is longer than 1 MiB")
	errTruncated   = errors.New("the gzipped file is cut short here")
)

// lineReader is the Reader for formats that have one entry on each line.
type lineReader struct {
	text  *bufio.Reader
	parse func(line []byte, e *Entry) error
	line  int
	// long is a reused buffer for lines that do not fit in the buffer of text.
	long        []byte
	isTruncated bool
}

func (r *lineReader) Read(e *Entry) error {
	for {
		line, err := r.next()
		if err != nil {
			return err
		}
		// Truncating a log that is being written leaves NULs, and concatenating files leaves BOMs.
		line = bytes.TrimSpace(bytes.TrimLeft(line, "\x00"+utf8text.BOM))
		if len(line) == 0 {
			continue
		}
		e.Line = r.line
		if err := r.parse(line, e); err != nil {
			return &LineError{r.line, err}
		}
		return nil
	}
}

// next returns the next line, which is valid until the next call. It returns a *LineError for a
// line that is too long, and at the point where a gzipped file is truncated.
func (r *lineReader) next() ([]byte, error) {
	if r.isTruncated {
		return nil, io.EOF
	}
	r.line++
	line, err := r.text.ReadSlice('\n')
	if errors.Is(err, bufio.ErrBufferFull) {
		r.long = append(r.long[:0], line...)
		for errors.Is(err, bufio.ErrBufferFull) {
			line, err = r.text.ReadSlice('\n')
			if len(r.long) <= MaxLineSize {
				r.long = append(r.long, line...)
			}
		}
		line = r.long
	}
	r.isTruncated = errors.Is(err, io.ErrUnexpectedEOF)
	if r.isTruncated {
		return nil, &LineError{r.line, errTruncated}
	}
	if err != nil && (!errors.Is(err, io.EOF) || len(line) == 0) {
		return nil, err
	}
	if len(line) > MaxLineSize {
		return nil, &LineError{r.line, errLineTooLong}
	}
	return line, nil
}
