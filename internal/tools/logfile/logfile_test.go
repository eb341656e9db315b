package logfile

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
)

// readAll gives a line for each entry or fault.
func readAll(text string, options Options) string {
	reader, err := Open(strings.NewReader(text), options)
	var lines []string
	for err == nil {
		e := Entry{Values: make([]Value, len(options.Fields))}
		err = reader.Read(&e)
		if errors.As(err, new(*LineError)) {
			lines, err = append(lines, err.Error()), nil
		} else if err == nil {
			line := fmt.Sprint(e.Line, " ", time.UnixMicro(e.Time).UTC().Format("15:04:05.999999"))
			for i, v := range e.Values {
				if v.Present {
					line += " " + options.Fields[i] + "=" + v.Text
				}
			}
			lines = append(lines, line)
		}
	}
	if !errors.Is(err, io.EOF) {
		lines = append(lines, "fatal: "+err.Error())
	}
	return strings.Join(lines, "\n")
}

func gzipped(text string) string {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, _ = w.Write([]byte(text))
	_ = w.Close()
	return packed.String()
}

func TestAccessLines(t *testing.T) {
	const at = " [15/Jan/2026:11:30:00 +0200] "
	for line, want := range map[string]string{
		`192.0.2.1 - -` + at + `"GET /a?b=1 HTTP/1.1" 200 12`:                              "ip=192.0.2.1 method=GET path=/a status=200 bytes=12",
		`::1 - ann lee` + at + `"POST /a b HTTP/2.0" 401 - "-" "x \"y\" \\" "10.0.0.1"`:    `ip=::1 user=ann lee method=POST path=/a b status=401 user_agent=x "y" \`,
		`shop.test:443 192.0.2.1 - ""` + at + `"GET /\xC3\xA9 HTTP/1.1" 200 0 "r" "cut sh`: "host=shop.test ip=192.0.2.1 method=GET path=/é status=200 bytes=0 referer=r user_agent=cut sh",
		`192.0.2.1 - -` + at + `"\x16\x03\x01" 400 0 "-" "-"`:                              "ip=192.0.2.1 status=400 bytes=0",
		`192.0.2.1 - -` + at + `"-" 408 -`:                                                 "ip=192.0.2.1 status=408",
	} {
		if got := readAll(line, Options{Fields: strings.Fields(accessNames)}); got != "1 09:30:00 "+want {
			t.Errorf("%s\ngot  %s\nwant %s", line, got, want)
		}
	}
}

func TestSpellingsOfOneLog(t *testing.T) {
	const clean = "time,user,n\n2026-01-15T09:30:00Z,é,1\n2026-01-15T09:30:01.5Z,b,2\n"
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	options := Options{Fields: []string{"user", "n"}}
	for text, lines := range map[string][2]int{
		clean:          {2, 3},
		gzipped(clean): {2, 3},
		utf16:          {2, 3},
		"\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"):            {2, 3},
		"Calls in January\n\n" + clean + ",,\n":                       {4, 5},
		"sep=;\n" + strings.ReplaceAll(clean, ",", ";"):               {3, 4},
		strings.ReplaceAll(clean, ",", "\t"):                          {2, 3},
		strings.ReplaceAll(clean, ",", " , "):                         {2, 3},
		strings.Replace(clean, "1\n", "1\ntime,user,n\n", 1):          {2, 4},
		"N,\"User\",TIMESTAMP\n1,\"é\",1768469400\n2,b,1768469401500": {2, 3},
		`{"Time": "2026-01-15 09:30:00", "user": "\u00e9", "USER": "x", "n": 1, "o": {"n": 5}}` + "\n\n" + `{"N": 2, "user": "b", "@timestamp": 1768469401.5}`: {1, 3},
	} {
		want := fmt.Sprintf("%d 09:30:00 user=é n=1\n%d 09:30:01.5 user=b n=2", lines[0], lines[1])
		if got := readAll(text, options); got != want {
			t.Errorf("%q gives\n%s\nwant\n%s", text, got, want)
		}
	}
}

func TestFaults(t *testing.T) {
	const good = `192.0.2.1 - - [15/Jan/2026:09:30:00 +0000] "GET / HTTP/1.1" 200 1` + "\n"
	for text, want := range map[string]string{
		"rubbish\n" + good: "line 1: it is not in the common or combined format: no address and [time]\n2 09:30:00",
		good[:50]:          "line 1: it has no whole quoted request",
		good + strings.Repeat("x", 3<<20) + "\n" + good: "line 2: it is longer than 1 MiB\n3 09:30:00",
		strings.ReplaceAll(good+good, "\n", "\r"):       "fatal: its lines end in a bare carriage return",
		strings.TrimSuffix(gzipped(good+good), "\x00"):  "2 09:30:00\nline 3: the gzipped file is cut short here",
		"hello\n":                        "fatal: it is not an access log",
		"{\"a\": 1}\n{\"time\": 5\n[]\n": "line 1: it has no time or timestamp field\nline 2: it is not valid JSON",
		"time,m\n1,2\n":                  `fatal: it has no column "n"; its columns are "time, m"`,
		"time,n,n\n":                     `fatal: it has two columns named "n"`,
		"time,n\n1\n2,4,808\n3,\"a\nb\"\n4,x\"\n5,y\n":     "line 2: it has 1 cells, and the header has 2\nline 3: it has 3 cells, and the header has 2\n4 00:00:03 n=a\nb\nline 6: bare \" in non-quoted-field\n7 00:00:05 n=y",
		"time,n\n1,a\n2,\"" + strings.Repeat("3,c\n", 200): "line 3: extraneous or missing \" in quoted-field\n4 00:00:03 n=c",
	} {
		if got := readAll(text, Options{Fields: []string{"n"}, Required: []string{"n"}}); !strings.Contains(got, want) {
			t.Errorf("%.80q gives\n%.400s\nwant\n%s", text, got, want)
		}
	}
}

func TestTimes(t *testing.T) {
	want := time.Date(2026, 2, 1, 21, 30, 0, 0, time.UTC).UnixMicro()
	for order, texts := range map[DateOrder][]string{
		"": {
			"2026-02-01T21:30:00Z", "2026-02-01 21:30:00.0000000", "2026-02-02T05:30:00+08:00", "2026-02-01 22:30:00+01", "2026-02-01T16:30:00,000-0500",
			"2026/02/01 21:30", "2026-02-01 21:30:00 UTC", "2026-02-01 21:30:00 +0000 UTC", "01/Feb/2026:21:30:00 +0000", "Sun, 01 Feb 2026 21:30:00 GMT",
			"Feb 1, 2026 9:30:00 PM", "20260201213000", "1769981400", "1769981400.000", "1769981400000", "1769981400000000", "1769981400000000000",
		},
		DayFirst:   {"01/02/2026 21:30:00", "1.2.26 21:30"},
		MonthFirst: {"2/1/2026 9:30:00 PM"},
	} {
		p := timeParser{order: order}
		for _, text := range texts {
			if got, err := p.parse(text); got != want || err != nil {
				t.Errorf("%s gives %s, %v", text, time.UnixMicro(got).UTC(), err)
			}
		}
	}
	for text, want := range map[string]string{
		"01/02/2026 21:30:00": "--date-order", "2026-02-01 21:30:00 CST": "is not one like", "46054.89583333": "spreadsheet",
		"1969-12-31T00:00:00Z": "between 1970 and 2200", "99999999999": "between 1970 and 2200", "21:30:00": "is not one like", "": "empty",
	} {
		if _, err := new(timeParser).parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gives %v, want %q", text, err, want)
		}
	}
}
