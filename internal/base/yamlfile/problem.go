package yamlfile

import (
	"fmt"
	"strings"

	"github.com/agnivade/levenshtein"
)

// Problem is an error or a warning at one position in a file, with a suggested fix.
type Problem struct {
	Line       int    `json:"line"`
	Column     int    `json:"column"`
	Message    string `json:"message"`
	Suggestion string `json:"suggestion"`
}

// String returns the line number, the message and the suggestion, on one line.
func (p Problem) String() string {
	return fmt.Sprintf("line %d: %s; %s", p.Line, p.Message, p.Suggestion)
}

// Problems lists the errors or the warnings of a file, in line order.
type Problems []Problem

// Error returns the problems, one on each line.
func (ps Problems) Error() string {
	lines := make([]string, len(ps))
	for i, p := range ps {
		lines[i] = p.String()
	}
	return strings.Join(lines, "\n")
}

// Nearest returns the choice that is most similar to name, ignoring case. isClose reports whether
// it is similar enough for name to be a typo of it.
func Nearest(name string, choices []string) (best string, isClose bool) {
	name = strings.ToLower(name[:min(len(name), 64)])
	least := len(name) + 1000
	for _, choice := range choices {
		distance := levenshtein.ComputeDistance(name, strings.ToLower(choice))
		if overlaps(name, choice) {
			distance = min(distance, 2)
		}
		if distance < least {
			best = choice
			least = distance
		}
	}
	return best, least <= max(2, len(name)/3)
}

// overlaps reports whether name looks like a shortened or an extended form of choice.
func overlaps(name, choice string) bool {
	if len(name) <= 2 {
		return false
	}
	if strings.Contains(choice, name) || strings.HasPrefix(name, choice) {
		return true
	}
	return len(name) > 4 && strings.HasPrefix(choice, name[:len(name)-1])
}

// Suggest returns a hint, such as `did you mean "rate"?`, for a name that is not among the choices.
func Suggest(name string, choices []string) string {
	best, isClose := Nearest(name, choices)
	switch {
	case isClose:
		return fmt.Sprintf("did you mean %q?", best)
	case len(choices) == 0:
		return "remove it"
	case len(choices) > 30:
		return fmt.Sprintf("the nearest is %q", best)
	}
	return fmt.Sprintf("the nearest is %q, of %s", best, strings.Join(choices, ", "))
}
