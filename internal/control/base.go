package control

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/weirhq/weir/internal/limit/policy"
)

var baseMarkPattern = regexp.MustCompile(`(?m)^# weir: based on version (\d{1,15})\b.*$`)

// ForEditing is the source, and if it can be built on, a last line that says on what. JSON has no place for that.
func (v *Version) ForEditing() string {
	base := v.Base
	switch {
	case v.State == enforced:
		base = v.Number
	case v.State != proposed && v.State != approved && v.Rollout == nil:
		return v.Source
	}
	if json.Valid([]byte(v.Source)) {
		return v.Source
	}
	return fmt.Sprintf(
		"%s\n# weir: based on version %d. This line keeps a proposal from undoing another person's change.\n",
		strings.TrimSuffix(v.Source, "\n"),
		base,
	)
}

// cutBaseMark gives the last one's version, or 0. No other line moves.
func cutBaseMark(d *policy.Document) (edited int64) {
	for _, at := range slices.Backward(baseMarkPattern.FindAllStringSubmatchIndex(d.Source, 10)) {
		if edited == 0 {
			edited, _ = strconv.ParseInt(d.Source[at[2]:at[3]], 10, 64) // they are digits
		}
		rest := d.Source[at[1]:]
		if strings.TrimSpace(rest) == "" {
			rest = ""
		}
		d.Source = d.Source[:at[0]] + rest
	}
	return edited
}

// checkEdited lets people go on editing one file, as long as all that has been enforced since is their own.
func (t *tx) checkEdited(edited int64, d policy.Document) error {
	if edited != 0 && t.document(t.Enforced) == d {
		return nil
	}
	for number := t.Enforced; edited != 0 && number != edited; {
		v, err := t.version(number)
		number = v.Base
		if err != nil || v.Number < edited || v.Author != t.actor.Name {
			return conflict(
				"conflict: the file's last line says that it is based on version %d, and version %d is now enforced; "+
					"make the change on that one (`weir policy show`), or pass --base %[2]d to replace it knowingly",
				edited,
				t.Enforced,
			)
		}
	}
	return nil
}
