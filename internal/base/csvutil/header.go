// Package csvutil reads CSV in the dialects that people save it in (header.go), and escapes cells
// so that a spreadsheet will not run them as formulas (spreadsheet.go).
package csvutil

import (
	"encoding/csv"
	"io"
	"slices"
	"strings"
)

// NewReader returns a CSV reader that uses the delimiter and accepts rows with any number of cells.
func NewReader(text io.Reader, delimiter rune) *csv.Reader {
	rows := csv.NewReader(text)
	rows.Comma = delimiter
	rows.FieldsPerRecord = -1
	rows.TrimLeadingSpace = delimiter != '\t'
	return rows
}

// ParseHeader reads line as a header row, and returns its delimiter and trimmed column names. It
// tries comma, semicolon, tab and pipe, and picks the delimiter that gives the most columns. At
// least one column must satisfy isRequired. Otherwise the line is not a header, and columns is nil.
func ParseHeader(line string, isRequired func(name string) bool) (delimiter rune, columns []string) {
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

// Trim removes the white space around each cell, in place.
func Trim(cells []string) {
	for i, cell := range cells {
		cells[i] = strings.TrimSpace(cell)
	}
}

// IsBlank reports whether every cell is empty.
func IsBlank(cells []string) bool {
	return !slices.ContainsFunc(cells, func(cell string) bool { return cell != "" })
}
