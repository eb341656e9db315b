package policy

import (
	"bytes"
	"crypto/sha256"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"unicode/utf8"
	"unique"

	"github.com/weirhq/weir/internal/base/csvutil"
	"github.com/weirhq/weir/internal/base/utf8text"
	"github.com/weirhq/weir/internal/base/yamlfile"
)

const maxRowsSize = 256 << 20

// ReadRows returns the content of a lookup's CSV file. It refuses a file larger than 256 MiB.
func ReadRows(path string) ([]byte, error) {
	if info, err := os.Stat(path); err == nil && info.Size() > maxRowsSize {
		return nil, fmt.Errorf("%s is larger than 256 MiB", path)
	}
	return os.ReadFile(path)
}

// rowReader compiles rows, from a CSV file or from a control plane's table.
type rowReader struct {
	*Lookup
	rows   rows
	header []string
	// key is the index in header of the column that holds each row's lookup key.
	key int
	// sources maps each attribute in rows.columns, by position, to the index of its column in
	// header.
	sources []int
	// changes lists, for each limit, the columns that set its rate, burst or concurrency.
	changes map[*Limit][]quotaColumn
	// known caches quotas by their cells, so that the same rate is parsed only once.
	known map[string]*Quota
	// lines has each row's line number in the file.
	lines []int
	// warnedOf has the limits for which some row's quota has already caused a warning.
	warnedOf map[*Limit]bool
	// each, if it is set, is called with every row.
	each func(key string, cells []string)
	// names caches the ColumnName of each column. storedRow fills it on first use.
	names []string
	// onBadQuota, if it is set, is called for an invalid quota, and the row keeps the limit's own
	// quota. Otherwise an invalid quota is an error.
	onBadQuota func(error)
}

// quotaColumn is a column that sets a limit's rate, burst or concurrency, such as rate:chat-user.
type quotaColumn struct {
	key    string
	column int
}

// decodeText returns content as UTF-8 with no byte order mark. It also accepts UTF-16 that has such
// a mark.
func decodeText(content []byte) ([]byte, error) {
	content, err := utf8text.Decode(content)
	if err != nil || !utf8.Valid(content) {
		return nil, errors.New("it is not UTF-8; save it as UTF-8")
	}
	return content, nil
}

func (l *Lookup) newReader() *rowReader {
	return &rowReader{
		Lookup:   l,
		rows:     rows{byKey: map[string]int32{}},
		changes:  map[*Limit][]quotaColumn{},
		known:    map[string]*Quota{},
		warnedOf: map[*Limit]bool{},
	}
}

// SetRows replaces the rows with those in the content of a CSV file. After an error the old rows
// stay in use. An error never quotes a row's key, which may be a secret.
func (l *Lookup) SetRows(content []byte) error {
	r := l.newReader()
	r.rows.digest = sha256.Sum256(content)
	if r.rows.digest == l.rows.Load().digest {
		return nil
	}
	err := r.read(content)
	if err == nil {
		l.rows.Store(new(r.rows))
	}
	return err
}

func (r *rowReader) read(content []byte) error {
	content, err := decodeText(content)
	if err != nil {
		return err
	}
	records, skipped, err := r.readHeader(content)
	for err == nil {
		var cells []string
		cells, err = records.Read()
		if err == nil {
			line, _ := records.FieldPos(0)
			err = r.add(cells, line+skipped)
			if err != nil {
				return fmt.Errorf("line %d: %w", line+skipped, err)
			}
		}
	}
	if parse, ok := errors.AsType[*csv.ParseError](err); ok {
		return fmt.Errorf("line %d: %w", parse.StartLine+skipped, parse.Err)
	}
	if !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

// readHeader finds the first line that has the key's column, and skips any title lines before it.
// It returns a reader for the rest, and the number of lines up to and including the header.
func (r *rowReader) readHeader(content []byte) (records *csv.Reader, skipped int, err error) {
	by := r.By()
	isKey := func(name string) bool { return sameColumn(name, by) }
	// Excel's "CSV (Macintosh)" ends its lines with a bare carriage return.
	if !bytes.ContainsRune(content, '\n') {
		content = bytes.ReplaceAll(content, []byte("\r"), []byte("\n"))
	}
	for line := range bytes.Lines(content) {
		delimiter, header := csvutil.ParseHeader(string(line), isKey)
		content = content[len(line):]
		skipped++
		if header == nil {
			continue
		}
		if bytes.ContainsRune(bytes.TrimSpace(line), '\r') {
			return nil, 0, errors.New("its lines end in a bare carriage return; save it with LF or CRLF line ends")
		}
		if err := r.setHeader(header, slices.IndexFunc(header, isKey)); err != nil {
			return nil, 0, fmt.Errorf("line %d: %w", skipped, err)
		}
		return csvutil.NewReader(bytes.NewReader(content), delimiter), skipped, nil
	}
	return nil, 0, fmt.Errorf("it has no header with the column %q", by)
}

// setHeader checks the header, and works out what each column supplies. key is the index of the
// key's column.
func (r *rowReader) setHeader(header []string, key int) error {
	r.header = header
	r.key = key
	for i := range header {
		if err := r.addColumn(i); err != nil {
			return fmt.Errorf("column %.64q %w", header[i], err)
		}
	}
	var err error
	r.rows.warnings, err = r.checkColumns(header)
	return err
}

// sameColumn compares names without regard to case, and treats a space as an underscore, so that
// "API Key" is the same as api_key.
func sameColumn(a, b string) bool {
	return strings.EqualFold(strings.ReplaceAll(a, " ", "_"), strings.ReplaceAll(b, " ", "_"))
}

// addColumn registers column i of the header as a quota or an attribute, or ignores it if the
// policy has no use for it.
func (r *rowReader) addColumn(i int) error {
	name := r.header[i]
	if name != "" && slices.ContainsFunc(r.header[:i], func(earlier string) bool { return sameColumn(earlier, name) }) {
		return errors.New("is given twice")
	}
	if key, limit, isQuota := r.quotaColumn(name); isQuota {
		if limit == nil {
			return r.noSuchLimit(name)
		}
		r.changes[limit] = append(r.changes[limit], quotaColumn{key, i})
		return nil
	}
	a := r.attributeColumn(name)
	switch {
	case a < 0 || i == r.key:
	case isBuiltIn(r.policy.attributes.names[a]):
		return errors.New("would replace a built-in attribute; rename it")
	case slices.Contains(r.policy.attributes.captured, attribute(a)):
		return errors.New("has the name of a path segment, so a client could choose it; rename one")
	default:
		r.rows.columns = append(r.rows.columns, attribute(a))
		r.sources = append(r.sources, i)
	}
	return nil
}

// add checks and compiles one row. It skips blank rows and repeats of the header.
func (r *rowReader) add(cells []string, line int) error {
	csvutil.Trim(cells)
	if csvutil.IsBlank(cells) || slices.Equal(cells, r.header) {
		return nil
	}
	if len(cells) < len(r.header) && !csvutil.IsBlank(r.header[len(cells):]) ||
		len(cells) > len(r.header) && !csvutil.IsBlank(cells[len(r.header):]) {
		return fmt.Errorf("it has %d cells, and the header has %d", len(cells), len(r.header))
	}
	if slices.ContainsFunc(cells, func(cell string) bool { return len(cell) > MaxValueSize }) {
		return errors.New("a cell is longer than 4 KiB")
	}
	spellings := r.policy.attributes.spellings
	key := r.policy.Normalize(r.By(), cells[r.key])
	row := len(r.lines)
	if earlier, twice := r.rows.byKey[key]; twice {
		return fmt.Errorf("its %s is also on line %d", r.header[r.key], r.lines[earlier])
	}
	if key == "" {
		return fmt.Errorf("its %s is empty", r.header[r.key])
	}
	r.rows.byKey[r.keep(key, strings.Clone)] = int32(row)
	r.lines = append(r.lines, line)
	r.rows.count = row + 1
	for i, column := range r.sources {
		text := spellings[r.rows.columns[i]].normalize(cells[column])
		r.rows.cells = append(r.rows.cells, r.keep(text, interned))
	}
	for l, columns := range r.changes {
		quota, err := r.quota(l, columns, cells)
		if err != nil && r.onBadQuota == nil {
			return err
		}
		if err != nil {
			r.onBadQuota(err)
		}
		if r.rows.quotas == nil {
			r.rows.quotas = map[string][]*Quota{}
		}
		r.rows.quotas[l.Name] = append(r.rows.quotas[l.Name], quota)
		r.rows.noteQuota(l.Name, quota)
	}
	if r.each != nil {
		r.each(key, cells)
	}
	return nil
}

// keep returns a cell's text in a form that is safe to retain. A cell from a file shares memory
// with its whole line, which may hold a secret, so for a file keep returns copied(text).
func (r *rowReader) keep(text string, copied func(string) string) string {
	if r.rows.tableColumns != nil {
		return text
	}
	return copied(text)
}

func interned(text string) string { return unique.Make(text).Value() }

// quota makes a row's quota for the limit, as an override with the same values would. It returns
// nil if the row's quota cells are empty.
func (r *rowReader) quota(l *Limit, columns []quotaColumn, cells []string) (*Quota, error) {
	fields := yamlfile.Fields{}
	texts := l.Name
	for _, c := range columns {
		texts += "\x00" + cells[c.column]
		if cells[c.column] != "" {
			fields[c.key] = yamlfile.Scalar(cells[c.column])
		}
	}
	if quota, ok := r.known[texts]; ok || len(fields) == 0 {
		return quota, nil
	}
	p := &parser{timeUnits: timeUnits()}
	r.known[texts] = p.changeQuota(l, r.settings[l.Name], fields)
	if problems, ok := errors.AsType[yamlfile.Problems](p.Err()); ok {
		r.known[texts] = nil
		return nil, fmt.Errorf("for limit %q, %s (%s)", l.Name, problems[0].Message, problems[0].Suggestion)
	}
	if doubts := p.Warnings(); len(doubts) > 0 && !r.warnedOf[l] {
		r.warnedOf[l] = true
		const format = "in a row, %s; give such rows a cell in the column %.140q"
		r.rows.warnings = append(r.rows.warnings, fmt.Sprintf(format, doubts[0].Message, "burst:"+l.Name))
	}
	return r.known[texts], nil
}

// noteQuota updates smallestQuotas with one more row's quota, which may be nil.
func (r *rows) noteQuota(limit string, q *Quota) {
	if q == nil || q.Rule.Closed {
		return
	}
	if r.smallestQuotas == nil {
		r.smallestQuotas = map[string]*Quota{}
	}
	if known := r.smallestQuotas[limit]; known == nil || q.Rule.Limit < known.Rule.Limit {
		r.smallestQuotas[limit] = q
	}
}
