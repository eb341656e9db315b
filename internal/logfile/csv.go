package logfile

import (
	"bufio"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
)

type csvReader struct {
	rows    *csv.Reader
	input   *rowBound
	header  []string
	skipped int // lines before the header
	// sources gives each wanted field's column, or -1.
	sources    []int
	timeColumn int
	// needed is how many cells a row must have.
	needed int
	times  timeParser
}

// rowBound keeps a quote that is never closed from taking in the whole file.
type rowBound struct {
	io.Reader
	left int
}

func (b *rowBound) Read(p []byte) (int, error) {
	if b.left <= 0 {
		return 0, errLineTooLong
	}
	n, err := b.Reader.Read(p)
	b.left -= n
	return n, err
}

func newRows(text io.Reader, delimiter rune) *csv.Reader {
	rows := csv.NewReader(text)
	rows.Comma, rows.FieldsPerRecord, rows.ReuseRecord, rows.TrimLeadingSpace = delimiter, -1, true, delimiter != '\t'
	return rows
}

// parseHeader gives no columns unless one of them is the time.
func parseHeader(line string) (delimiter rune, columns []string) {
	for _, candidate := range ",;\t|" {
		cells, err := newRows(strings.NewReader(line), candidate).Read()
		if trim(cells); err == nil && len(cells) > len(columns) && slices.ContainsFunc(cells, isTimeName) {
			delimiter, columns = candidate, cells
		}
	}
	return delimiter, columns
}

func trim(cells []string) {
	for i, cell := range cells {
		cells[i] = strings.TrimSpace(cell)
	}
}

func isBlank(cells []string) bool {
	return !slices.ContainsFunc(cells, func(cell string) bool { return cell != "" })
}

func newCSVReader(text *bufio.Reader, head []string, options Options) (*csvReader, error) {
	r := &csvReader{input: &rowBound{Reader: text}, times: timeParser{order: options.DateOrder}}
	var delimiter rune
	for _, line := range head {
		if _, err := text.Discard(len(line)); err != nil {
			return nil, err
		}
		r.skipped += strings.Count(line, "\n")
		if delimiter, r.header = parseHeader(line); r.header != nil {
			break
		}
	}
	if r.header == nil {
		return nil, errors.New("it has no header with a time or timestamp column")
	}
	r.rows, r.timeColumn = newRows(r.input, delimiter), slices.IndexFunc(r.header, isTimeName)
	r.needed = r.timeColumn + 1
	for _, name := range options.Fields {
		column := position(r.header, name)
		if column < 0 && slices.Contains(options.Required, name) {
			return nil, fmt.Errorf("it has no column %q; its columns are %.500q", name, strings.Join(r.header, ", "))
		}
		if column >= 0 && slices.Contains(r.header[column+1:], r.header[column]) {
			return nil, fmt.Errorf("it has two columns named %q; rename one", name)
		}
		r.sources, r.needed = append(r.sources, column), max(r.needed, column+1)
	}
	return r, nil
}

func (r *csvReader) Read(e *Entry) error {
	for {
		r.input.left = MaxLineSize
		cells, err := r.rows.Read()
		if err != nil {
			return r.explain(err)
		}
		e.Line, _ = r.rows.FieldPos(0)
		e.Line += r.skipped
		// Joining files repeats the header.
		if trim(cells); isBlank(cells) || len(cells) > r.timeColumn && isTimeName(strings.TrimPrefix(cells[r.timeColumn], "\ufeff")) {
			continue
		}
		if err := r.fill(e, cells); err != nil {
			return &LineError{e.Line, 1, err}
		}
		return nil
	}
}

func (r *csvReader) explain(err error) error {
	if parse, ok := errors.AsType[*csv.ParseError](err); ok {
		return &LineError{parse.StartLine + r.skipped, parse.Line - parse.StartLine + 1, parse.Err}
	}
	if errors.Is(err, errLineTooLong) {
		line, _ := r.rows.FieldPos(0)
		return fmt.Errorf("the row at line %d is longer than 1 MiB; is a quote left open?", line+r.skipped)
	}
	return err
}

func (r *csvReader) fill(e *Entry, cells []string) (err error) {
	if len(cells) < r.needed || len(cells) > len(r.header) && !isBlank(cells[len(r.header):]) {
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
