package csvutil

import "strings"

// Text puts an apostrophe before a cell that a spreadsheet would take for a formula.
func Text(cell string) string {
	if trimmed := strings.TrimSpace(cell); trimmed != "" && strings.ContainsAny(trimmed[:1], "=+-@") {
		return "'" + cell
	}
	return cell
}
