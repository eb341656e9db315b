package logfile

import (
	"bufio"
	"encoding/csv"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/base/csvutil"
	"github.com/weirhq/weir/internal/base/utf8text"
)

// maxRowLines bounds a row whose quoted cells hold line breaks.
const maxRowLines = 100

type csvReader struct {
	lines lineReader
	// pending has lines that were read to find a closing quote.
	pending   []pendingLine
	delimiter rune
	header    []string
	// cells reads from row, which is given one row at a time.
	cells   *csv.Reader
	row     bufio.Reader
	rowText strings.Reader
	// sources gives each wanted field's column, or -1.
	sources    []int
	timeColumn int
	// needed is how many cells a row must have.
	needed int
	times  timeParser
}

type pendingLine struct {
	number int
	text   string
	err    error
}

func newCSVReader(text *bufio.Reader, head []string, options Options) (*csvReader, error) {
	r := &csvReader{lines: lineReader{text: text}, times: timeParser{order: options.DateOrder}}
	for _, line := range head {
		if _, err := text.Discard(len(line)); err != nil {
			return nil, err
		}
		r.lines.line += strings.Count(line, "\n")
		r.delimiter, r.header = csvutil.Parse(line, isTimeName)
		if r.header != nil {
			break
		}
	}
	if r.header == nil {
		return nil, errors.New("it has no header with a time or timestamp column")
	}
	r.timeColumn = slices.IndexFunc(r.header, isTimeName)
	r.row.Reset(&r.rowText)
	r.cells = csvutil.NewReader(&r.row, r.delimiter)
	r.needed = r.timeColumn + 1
	r.cells.ReuseRecord = true
	for _, name := range options.Fields {
		column := position(r.header, name)
		if column < 0 && slices.Contains(options.Required, name) {
			return nil, fmt.Errorf("it has no column %q; its columns are %.500q", name, strings.Join(r.header, ", "))
		}
		if column >= 0 && slices.Contains(r.header[column+1:], r.header[column]) {
			return nil, fmt.Errorf("it has two columns named %q; rename one", name)
		}
		r.sources = append(r.sources, column)
		r.needed = max(r.needed, column+1)
	}
	return r, nil
}

func (r *csvReader) Read(e *Entry) error {
	for {
		cells, err := r.nextRow(&e.Line)
		if err != nil {
			return err
		}
		// Joining files repeats the header.
		csvutil.Trim(cells)
		if csvutil.IsBlank(cells) ||
			len(cells) > r.timeColumn && isTimeName(strings.TrimPrefix(cells[r.timeColumn], utf8text.BOM)) {
			continue
		}
		if err := r.fill(e, cells); err != nil {
			return &LineError{e.Line, err}
		}
		return nil
	}
}

func (r *csvReader) peek(i int) pendingLine {
	if i == len(r.pending) {
		text, err := r.lines.next()
		r.pending = append(r.pending, pendingLine{r.lines.line, string(text), err})
	}
	return r.pending[i]
}

// nextRow loses only the first line of a row that it cannot read, so a quote
// that is left open does not swallow the rows after it.
func (r *csvReader) nextRow(number *int) (cells []string, err error) {
	first := r.peek(0)
	taken := 1
	defer func() { r.pending = slices.Delete(r.pending, 0, taken) }()
	text, quotes := first.text, strings.Count(first.text, `"`)
	*number = first.number
	if first.err != nil || quotes == 0 {
		return strings.Split(text, string(r.delimiter)), first.err
	}
	n := 1
	for ; quotes%2 == 1 && n < maxRowLines && len(text) < MaxLineSize && r.peek(n).err == nil; n++ {
		text, quotes = text+r.pending[n].text, quotes+strings.Count(r.pending[n].text, `"`)
	}
	r.rowText.Reset(text)
	r.row.Reset(&r.rowText)
	cells, err = r.cells.Read()
	if parse, ok := errors.AsType[*csv.ParseError](err); ok {
		return nil, &LineError{first.number, parse.Err}
	}
	taken = n
	return cells, err
}

func (r *csvReader) fill(e *Entry, cells []string) (err error) {
	if len(cells) < r.needed || len(cells) > len(r.header) && !csvutil.IsBlank(cells[len(r.header):]) {
		return fmt.Errorf("it has %d cells, and the header has %d", len(cells), len(r.header))
	}
	for i, column := range r.sources {
		if column >= 0 && cells[column] != "" {
			e.Values[i] = Value{cells[column], true}
		}
	}
	e.Time, err = r.times.parse(cells[r.timeColumn])
	return err
}
