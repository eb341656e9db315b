package csvutil

import "strings"

// EscapeFormula returns the cell with an apostrophe in front if a spreadsheet would take it for a
// formula. It returns any other cell unchanged.
func EscapeFormula(cell string) string {
	if trimmed := strings.TrimSpace(cell); trimmed != "" && strings.ContainsAny(trimmed[:1], "=+-@") {
		return "'" + cell
	}
	return cell
}
