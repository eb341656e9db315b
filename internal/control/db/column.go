package db

import (
	"database/sql"
	"database/sql/driver"
	"encoding/json"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/control/refusal"
)

// Column converts between a Go value and its stored form. It serves both as a query's argument and
// as a target of a scan.
type Column interface {
	driver.Valuer
	sql.Scanner
}

// JSON returns a Column that stores target as JSON text. For a scan, target must be a pointer, and
// a NULL leaves it unchanged.
func JSON(target any) Column { return jsonColumn{target} }

type jsonColumn struct{ target any }

func (j jsonColumn) Value() (driver.Value, error) {
	text, err := json.Marshal(j.target)
	return string(text), err
}

func (j jsonColumn) Scan(value any) error {
	var text sql.NullString
	if err := text.Scan(value); err != nil || !text.Valid {
		return err
	}
	return json.Unmarshal([]byte(text.String), j.target)
}

// Time returns a Column that stores *target as microseconds since 1970, and the zero time as 0.
func Time(target *time.Time) Column { return timeColumn{target} }

type timeColumn struct{ target *time.Time }

func (t timeColumn) Value() (driver.Value, error) {
	if t.target.IsZero() {
		return int64(0), nil
	}
	return t.target.UnixMicro(), nil
}

func (t timeColumn) Scan(value any) error {
	var micros sql.NullInt64
	err := micros.Scan(value)
	*t.target = time.Time{}
	if micros.Int64 != 0 {
		*t.target = time.UnixMicro(micros.Int64).UTC()
	}
	return err
}

// ToJSON returns value as JSON text, or "" if it cannot be encoded. A time can fail to encode, so
// store a value that holds one through JSON, which reports the failure.
func ToJSON(value any) string {
	text, _ := json.Marshal(value)
	return string(text)
}

// Storable cuts text to longest bytes, and replaces NUL and invalid UTF-8, so that both databases
// accept it. It is for text that cannot be refused, such as a part of a node's report.
func Storable(text string, longest int) string {
	text = strings.ToValidUTF8(text[:min(len(text), longest)], "\ufffd")
	return strings.ReplaceAll(text, "\x00", "\ufffd")
}

// StorableName is Storable with the size limit of a name.
func StorableName(name string) string { return Storable(name, refusal.MaxNameSize) }

// BoundCount clamps a count from a node's report, so that a faulty report cannot make a sum in the
// database overflow.
func BoundCount(count int64) int64 { return min(max(count, 0), 1e12) }
