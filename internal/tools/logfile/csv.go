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

// csvReader is the Reader for CSV.
type csvReader struct {
	lines lineReader
	// pending holds the lines that were read ahead in search of a closing quote.
	pending   []pendingLine
	delimiter rune
	header    []string
	// cells parses one row at a time. Its input is the buffered reader row, which reads from
	// rowText.
	cells   *csv.Reader
	row     bufio.Reader
	rowText strings.Reader
	// sources maps each wanted field to its column, or to -1 if the file lacks it.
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

// newCSVReader finds the header among the head lines, and consumes text up to the end of that
// header.
func newCSVReader(text *bufio.Reader, head []string, options Options) (*csvReader, error) {
	r := &csvReader{lines: lineReader{text: text}, times: timeParser{order: options.DateOrder}}
	for _, line := range head {
		if _, err := text.Discard(len(line)); err != nil {
			return nil, err
		}
		r.lines.line += strings.Count(line, "\n")
		r.delimiter, r.header = csvutil.ParseHeader(line, isTimeName)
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
		column := indexOfName(r.header, name)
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
		csvutil.Trim(cells)
		// A file that was concatenated from several repeats the header.
		isHeader := len(cells) > r.timeColumn && isTimeName(strings.TrimPrefix(cells[r.timeColumn], utf8text.BOM))
		if isHeader || csvutil.IsBlank(cells) {
			continue
		}
		if err := r.fill(e, cells); err != nil {
			return &LineError{e.Line, err}
		}
		return nil
	}
}

// peek returns the pending line at index i, and reads it first if i is one past the end.
func (r *csvReader) peek(i int) pendingLine {
	if i == len(r.pending) {
		text, err := r.lines.next()
		r.pending = append(r.pending, pendingLine{r.lines.line, string(text), err})
	}
	return r.pending[i]
}

// nextRow returns the cells of the next row, and sets *number to its line number. If the row is
// malformed, only its first line is dropped, so an unclosed quote does not swallow later rows.
func (r *csvReader) nextRow(number *int) (cells []string, err error) {
	first := r.peek(0)
	taken := 1
	defer func() { r.pending = slices.Delete(r.pending, 0, taken) }()
	text := first.text
	quotes := strings.Count(first.text, `"`)
	*number = first.number
	if first.err != nil || quotes == 0 {
		return strings.Split(text, string(r.delimiter)), first.err
	}
	// An odd number of quotes means that a quoted cell continues on the next line.
	n := 1
	for quotes%2 == 1 && n < maxRowLines && len(text) < MaxLineSize {
		next := r.peek(n)
		if next.err != nil {
			break
		}
		text += next.text
		quotes += strings.Count(next.text, `"`)
		n++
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
