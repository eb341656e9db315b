package logfile

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// DateOrder settles dates such as 01/02/2024. With the zero value they are refused.
type DateOrder string

// The orders.
const (
	DayFirst   DateOrder = "dmy"
	MonthFirst DateOrder = "mdy"
)

// endOfTime is the year 2200, in microseconds.
const endOfTime = 7_258_118_400e6

var (
	yearLastPattern = regexp.MustCompile(`^[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{2}`)
	// A spreadsheet's count of days, for the years 1995 to 2064.
	serialDayPattern = regexp.MustCompile(`^(3[5-9]|[45][0-9])[0-9]{3}\.[0-9]{5,}$`)
)

// timeParser tries first what worked last, since a log keeps to one spelling.
type timeParser struct {
	order   DateOrder
	layouts []string
	layout  string
	text    string
	time    int64
}

func (p *timeParser) parse(text string) (int64, error) {
	if text == "" {
		return 0, errors.New("its time is empty")
	}
	if text == p.text {
		return p.time, nil
	}
	micros, ok := parseEpoch(text)
	if ok && p.text == "" && serialDayPattern.MatchString(text) {
		return 0, fmt.Errorf(
			"time %s looks like a spreadsheet's count of days; format that column as a date and time",
			text,
		)
	}
	if !ok {
		t, err := p.parseDate(text)
		if err != nil {
			return 0, err
		}
		micros = t.UnixMicro()
	}
	if micros < 0 || micros >= endOfTime {
		return 0, fmt.Errorf("time %.64q is not between 1970 and 2200", text)
	}
	p.text = text
	p.time = micros
	return micros, nil
}

// parseEpoch tells seconds, milliseconds, microseconds and nanoseconds by size.
func parseEpoch(text string) (micros int64, ok bool) {
	if len(text) > 4 && text[4] == '-' || len(text) > 2 && text[2] == '/' {
		return 0, false // spares the common dates a failed parse
	}
	digits, fraction, _ := strings.Cut(text, ".")
	whole, err := strconv.ParseUint(digits, 10, 63)
	if err != nil || strings.Trim(fraction, "0123456789") != "" || len(digits) == len("20060102150405") {
		return 0, false
	}
	millionths, _ := strconv.ParseInt((fraction + "000000")[:6], 10, 64)
	switch n := int64(whole); {
	case n < 1e11:
		return n*1e6 + millionths, true
	case n < 1e14:
		return n*1e3 + millionths/1e3, true
	case n < 1e17:
		return n, true
	default:
		return n / 1e3, true
	}
}

func (p *timeParser) parseDate(text string) (time.Time, error) {
	if t, err := time.Parse(p.layout, text); err == nil {
		return t, nil
	}
	if p.order == "" && yearLastPattern.MatchString(text) {
		return time.Time{}, fmt.Errorf(
			"time %.64q could have the day or the month first; pass --date-order dmy or mdy",
			text,
		)
	}
	if p.layouts == nil {
		p.layouts = layouts(p.order)
	}
	for _, layout := range p.layouts {
		if t, err := time.Parse(layout, text); err == nil {
			p.layout = layout
			return t, nil
		}
	}
	return time.Time{}, fmt.Errorf("time %.64q is not one like 2026-01-15T09:30:00Z or 1768469400.25", text)
}

// layouts has no zone abbreviation but UTC and GMT, since the others are ambiguous.
func layouts(order DateOrder) []string {
	all := []string{
		time.RFC3339,
		"02/Jan/2006:15:04:05 -0700",
		time.DateTime,
		"20060102150405",
		"20060102T150405Z0700",
		time.ANSIC,
	}
	dates := []string{
		"2006-1-2",
		"2006/1/2",
		"2006.1.2",
		"2/Jan/2006",
		"2-Jan-2006",
		"2 Jan 2006",
		"2 January 2006",
		"Jan 2, 2006",
		"January 2, 2006",
		"Mon, 2 Jan 2006",
	}
	if day, ok := map[DateOrder]string{DayFirst: "2/1/", MonthFirst: "1/2/"}[order]; ok {
		for _, separator := range []string{"/", "-", "."} {
			dates = append(
				dates,
				strings.ReplaceAll(day, "/", separator)+"2006",
				strings.ReplaceAll(day, "/", separator)+"06",
			)
		}
	}
	for _, date := range dates {
		for _, clock := range []string{"T15:04:05", " 15:04:05", ":15:04:05", "T15:04", " 15:04", " 3:04:05 PM"} {
			for _, zone := range []string{"", "Z07:00", "Z0700", "Z07", " Z07:00", " Z0700", " UTC", " GMT", " -0700 UTC"} {
				all = append(all, date+clock+zone)
			}
		}
	}
	return all
}
