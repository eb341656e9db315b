package yamlfile

import (
	"fmt"
	"strings"

	"github.com/agnivade/levenshtein"
)

// Problem is a fault or a doubt at one place in a file.
type Problem struct {
	Line       int    `json:"line"`
	Column     int    `json:"column"`
	Message    string `json:"message"`
	Suggestion string `json:"suggestion"`
}

func (p Problem) String() string {
	return fmt.Sprintf("line %d: %s; %s", p.Line, p.Message, p.Suggestion)
}

// Problems is every fault of a file, in the order of their lines.
type Problems []Problem

func (ps Problems) Error() string {
	lines := make([]string, len(ps))
	for i, p := range ps {
		lines[i] = p.String()
	}
	return strings.Join(lines, "\n")
}

// Nearest is the choice most like a mistyped name, if one is like it at all.
func Nearest(name string, choices []string) (best string, isClose bool) {
	name = strings.ToLower(name[:min(len(name), 64)])
	least := len(name) + 1000
	for _, choice := range choices {
		distance := levenshtein.ComputeDistance(name, strings.ToLower(choice))
		if len(name) > 2 &&
			(strings.Contains(choice, name) || strings.HasPrefix(name, choice) || len(name) > 4 && strings.HasPrefix(choice, name[:len(name)-1])) {
			distance = min(distance, 2)
		}
		if distance < least {
			best = choice
			least = distance
		}
	}
	return best, least <= max(2, len(name)/3)
}

// Suggest says what to write in place of a name that is not among the choices.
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
