// Package logfile reads request logs as a stream of entries.
//
// logfile.go detects the format. access.go parses nginx and Apache access logs, jsonlines.go JSON
// Lines, and csv.go CSV. They share lines.go, which splits lines, and time.go, which parses
// timestamps.
package logfile

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/base/csvutil"
	"github.com/weirhq/weir/internal/base/utf8text"
)

// MaxLineSize is the most bytes in a line. A longer line gives a *LineError.
const MaxLineSize = 1 << 20

const (
	bufferSize = 64 << 10
	// headLines is how many non-blank lines are searched for one that reveals the format.
	headLines = 50
)

// Format is the format of a log. With the zero value, Open detects it from the first lines.
type Format string

// These are the supported formats. Access is the common or combined format of nginx and Apache.
const (
	Access    Format = "access"
	JSONLines Format = "jsonl"
	CSV       Format = "csv"
)

// Options say how to read a log.
type Options struct {
	Format    Format
	DateOrder DateOrder
	// Fields names the fields to read. If the log has no field with exactly that name, one that
	// differs only in letter case is used.
	Fields []string
	// Required lists the Fields that a CSV file must have as columns. Open fails if one is missing.
	Required []string
}

// Entry is one request in a log.
type Entry struct {
	// Line is the number of the line on which the entry starts, counting from 1.
	Line int
	// Time is in microseconds since the epoch.
	Time int64
	// Values has one element for each name in Options.Fields, in the same order.
	Values []Value
}

// Value is one field of an entry. Present is false if the entry lacks the field.
type Value struct {
	Text    string
	Present bool
}

// LineError explains why one line could not be read as an entry. Reading can continue after it.
type LineError struct {
	Line  int
	Cause error
}

// Error returns the line number and the cause.
func (e *LineError) Error() string { return fmt.Sprintf("line %d: %v", e.Line, e.Cause) }

// Reader returns a log's entries in file order. It is not safe for concurrent use.
type Reader interface {
	// Read fills in the next entry. The caller must pass Values that are zeroed and as long as
	// Options.Fields. Read returns io.EOF at the end, and a *LineError for a line that can be
	// skipped. Any other error is fatal.
	Read(*Entry) error
}

// Open returns a Reader for a log, which may be gzipped. It blocks while it reads the first lines,
// and fails if they match no format.
func Open(source io.Reader, options Options) (Reader, error) {
	raw := bufio.NewReader(source)
	source = raw
	if magic, _ := raw.Peek(2); string(magic) == "\x1f\x8b" {
		var err error
		source, err = gzip.NewReader(raw)
		if err != nil {
			return nil, fmt.Errorf("unpack it: %w", err)
		}
	}
	text := bufio.NewReaderSize(utf8text.NewReader(source), bufferSize)
	head, err := readHead(text)
	if err != nil {
		return nil, err
	}
	if strings.Contains(strings.TrimSpace(head[0]), "\r") {
		return nil, errors.New("its lines end in a bare carriage return; save it with LF or CRLF line ends")
	}
	text = bufio.NewReaderSize(io.MultiReader(strings.NewReader(strings.Join(head, "")), text), bufferSize)
	if options.Format == "" {
		options.Format, err = formatOf(head)
		if err != nil {
			return nil, err
		}
	}
	switch options.Format {
	case Access:
		return &lineReader{text: text, parse: newAccessParser(options).parse}, nil
	case JSONLines:
		return &lineReader{text: text, parse: newJSONParser(options).parse}, nil
	}
	return newCSVReader(text, head, options)
}

// readHead reads the first lines of text, for detecting the format. A line that is longer than the
// buffer is returned in pieces.
func readHead(text *bufio.Reader) (head []string, err error) {
	var filled, size int
	for filled < headLines && size < MaxLineSize && err == nil {
		var line []byte
		line, err = text.ReadSlice('\n')
		if errors.Is(err, bufio.ErrBufferFull) {
			err = nil
		}
		head = append(head, string(line))
		size += len(line)
		if len(bytes.TrimSpace(line)) > 0 {
			filled++
		}
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = nil // The Reader meets the same error when it gets this far.
	}
	return head, err
}

// formatOf detects the format from the first line that matches any. A blank log counts as Access.
func formatOf(head []string) (Format, error) {
	blank := true
	for _, line := range head {
		line = strings.TrimSpace(line)
		blank = blank && line == ""
		if strings.HasPrefix(line, "{") {
			return JSONLines, nil
		}
		if _, _, _, ok := cutAccessTime(line); ok {
			return Access, nil
		}
		if _, columns := csvutil.ParseHeader(line, isTimeName); columns != nil {
			return CSV, nil
		}
	}
	if blank {
		return Access, nil
	}
	return "", errors.New("it is not an access log in the common or combined format, " +
		"JSON Lines (one object a line), or CSV with a header that has a time or timestamp column")
}

func isTimeName(name string) bool {
	return strings.EqualFold(name, "time") || strings.EqualFold(strings.TrimPrefix(name, "@"), "timestamp")
}

// indexOfName returns the index of name in names, or else of a name that differs only in letter
// case, or else -1.
func indexOfName(names []string, name string) int {
	if i := slices.Index(names, name); i >= 0 {
		return i
	}
	return slices.IndexFunc(names, func(other string) bool { return strings.EqualFold(other, name) })
}
