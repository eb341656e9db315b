package versions

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/limit/policy"
)

// baseMarkPattern matches a base mark: the comment that ForEditing puts at the end of a policy
// file, to name the version that the file was copied from.
var baseMarkPattern = regexp.MustCompile(`(?m)^# weir: based on version (\d{1,15})\b.*$`)

// ForEditing returns the version's source, for someone to edit and propose. If the version can
// still be built on, the source ends with a base mark, a comment that names the version which an
// edit is based on. A JSON source gets no mark, since JSON has no comments. v.Document must not be
// nil.
func (v *Version) ForEditing() string {
	base := v.Base
	switch {
	case v.State == Enforced:
		base = v.Number
	case v.State != Proposed && v.State != Approved && v.Rollout == nil:
		return v.Source
	}
	if json.Valid([]byte(v.Source)) {
		return v.Source
	}
	const mark = "# weir: based on version %d. This line keeps a proposal from undoing another person's change.\n"
	return strings.TrimSuffix(v.Source, "\n") + "\n" + fmt.Sprintf(mark, base)
}

// CutBaseMark removes the "# weir: based on version N" comments from a document, and returns the
// last such N, or 0 if there is none. Every other line keeps its line number.
func CutBaseMark(d *policy.Document) (marked int64) {
	for _, at := range slices.Backward(baseMarkPattern.FindAllStringSubmatchIndex(d.Source, 10)) {
		if marked == 0 {
			marked, _ = strconv.ParseInt(d.Source[at[2]:at[3]], 10, 64) // The pattern matched digits.
		}
		rest := d.Source[at[1]:]
		if strings.TrimSpace(rest) == "" {
			rest = ""
		}
		d.Source = d.Source[:at[0]] + rest
	}
	return marked
}

// CheckBaseMark refuses a document that was copied from the version numbered marked, if someone
// other than the actor wrote a version that has been enforced since. So one person can go on
// editing one file. It accepts any document if marked is 0, and a document that is already
// enforced.
func (s Store) CheckBaseMark(marked int64, d policy.Document) error {
	enforced := s.tx.Enforced
	if marked == 0 || s.Document(enforced) == d {
		return nil
	}
	for number := enforced; number != marked; {
		v, err := s.Get(number)
		if err != nil || v.Number < marked || v.Author != s.tx.Actor.Name {
			const format = "conflict: the file's last line says that it is based on version %d, " +
				"and version %d is now enforced"
			hint := refusal.Hint{Code: refusal.StaleFile, Version: enforced}
			return refusal.Conflict.New(format, marked, enforced).WithHint(hint)
		}
		number = v.Base
	}
	return nil
}
