// Package csvutil reads CSV as people save it, and writes cells that a spreadsheet will not run.
package csvutil

import (
	"encoding/csv"
	"io"
	"slices"
	"strings"
)

// NewReader reads rows of any length.
func NewReader(text io.Reader, delimiter rune) *csv.Reader {
	rows := csv.NewReader(text)
	rows.Comma = delimiter
	rows.FieldsPerRecord = -1
	rows.TrimLeadingSpace = delimiter != '\t'
	return rows
}

// Parse gives no columns unless one of them is the one that a header must have.
func Parse(line string, isRequired func(name string) bool) (delimiter rune, columns []string) {
	for _, candidate := range ",;\t|" {
		cells, err := NewReader(strings.NewReader(line), candidate).Read()
		Trim(cells)
		if err == nil && len(cells) > len(columns) && slices.ContainsFunc(cells, isRequired) {
			delimiter = candidate
			columns = cells
		}
	}
	return delimiter, columns
}

// Trim drops the space around each cell.
func Trim(cells []string) {
	for i, cell := range cells {
		cells[i] = strings.TrimSpace(cell)
	}
}

// IsBlank reports whether every cell is empty.
func IsBlank(cells []string) bool {
	return !slices.ContainsFunc(cells, func(cell string) bool { return cell != "" })
}
