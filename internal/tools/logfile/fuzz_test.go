package logfile

import (
	"errors"
	"strings"
	"testing"
	"time"
)

func FuzzLog(f *testing.F) {
	f.Add(`h:443 ::1 - ann [15/Jan/2026:11:30:00 +0200] "POST /a\x20b HTTP/2.0" 401 - "-" "x \"y\""` + "\n")
	f.Add("Title\n\nTime;user;n\r\n01/02/2026 9:30:00 PM;\"a\nb\";1\r\n1769981400.5;b;2\r\n")
	f.Add(`{"@timestamp": "Sun, 01 Feb 2026 21:30:00 GMT", "attributes": {"user": "\u00e9"}, "cost": {"n": 1}}` + "\n" + `{"time": 1769981400000, "n": 2}`)
	f.Add(gzipped("time,n\n2026-02-01T16:30:00-0500,1\n"))
	f.Fuzz(func(t *testing.T, text string) {
		options := Options{Fields: []string{"ip", "user", "path", "n"}, DateOrder: DayFirst}
		reader, err := Open(strings.NewReader(text), options)
		for last := 0; err == nil; {
			e := Entry{Values: make([]Value, len(options.Fields))}
			err = reader.Read(&e)
			if errors.As(err, new(*LineError)) {
				err = nil
			} else if err == nil && (e.Line <= last || e.Time < 0 || time.UnixMicro(e.Time).UTC().Year() > 2200) {
				t.Fatalf("after line %d comes %+v", last, e)
			}
			last = max(last, e.Line)
		}
	})
}
