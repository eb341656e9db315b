// Package logfile streams the entries of access logs, JSON Lines and CSV.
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

// MaxLineSize bounds a line.
const MaxLineSize = 1 << 20

const (
	bufferSize = 64 << 10
	// headLines is how many lines may come before the first that shows the format.
	headLines = 50
)

// Format is the kind of a log. The zero value finds it from the first lines.
type Format string

// The formats.
const (
	Access    Format = "access"
	JSONLines Format = "jsonl"
	CSV       Format = "csv"
)

// Options say how to read a log.
type Options struct {
	Format    Format
	DateOrder DateOrder
	// Fields names the fields to keep. A log's field that differs from one only
	// in letter case stands in for it.
	Fields []string
	// Required names those of Fields without which a CSV file is refused.
	Required []string
}

// Entry is one request.
type Entry struct {
	Line int
	// Time is in microseconds since the epoch.
	Time int64
	// Values has one for each of Options.Fields.
	Values []Value
}

// Value is a field of an entry.
type Value struct {
	Text    string
	Present bool
}

// LineError says why a line holds no entry. Reading can go on after it.
type LineError struct {
	Line  int
	Cause error
}

func (e *LineError) Error() string { return fmt.Sprintf("line %d: %v", e.Line, e.Cause) }

// Reader gives entries in the file's order.
type Reader interface {
	// Read fills in an entry whose Values are empty. Its error is io.EOF at the
	// end, a *LineError, or else fatal.
	Read(*Entry) error
}

// Open reads a log that may be gzipped.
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

// readHead takes whole lines, and the start of one that is too long.
func readHead(text *bufio.Reader) (head []string, err error) {
	for filled, size := 0, 0; filled < headLines && size < MaxLineSize && err == nil; {
		var line []byte
		line, err = text.ReadSlice('\n')
		if errors.Is(err, bufio.ErrBufferFull) {
			err = nil
		}
		head = append(head, string(line))
		size = size + len(line)
		if len(bytes.TrimSpace(line)) > 0 {
			filled++
		}
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = nil // reading on meets it again
	}
	return head, err
}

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
		if _, columns := csvutil.Parse(line, isTimeName); columns != nil {
			return CSV, nil
		}
	}
	if blank {
		return Access, nil
	}
	return "", errors.New(
		"it is not an access log in the common or combined format, JSON Lines (one object a line), or CSV with a header that has a time or timestamp column",
	)
}

func isTimeName(name string) bool {
	return strings.EqualFold(name, "time") || strings.EqualFold(strings.TrimPrefix(name, "@"), "timestamp")
}

// position finds a name, in another letter case if need be, or gives -1.
func position(names []string, name string) int {
	if i := slices.Index(names, name); i >= 0 {
		return i
	}
	return slices.IndexFunc(names, func(other string) bool { return strings.EqualFold(other, name) })
}
