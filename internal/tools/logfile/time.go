package logfile

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// DateOrder tells whether the day or the month comes first in a date such as 01/02/2024. With the
// zero value, such dates are rejected.
type DateOrder string

// These are the two date orders.
const (
	DayFirst   DateOrder = "dmy"
	MonthFirst DateOrder = "mdy"
)

// maxTime is the start of the year 2200, in microseconds since the epoch. Times must be before it.
const maxTime = 7_258_118_400e6

var (
	yearLastPattern = regexp.MustCompile(`^[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{2}`)
	// serialDayPattern matches a date that a spreadsheet saved as a count of days, for the years
	// 1995 to 2064.
	serialDayPattern = regexp.MustCompile(`^(3[5-9]|[45][0-9])[0-9]{3}\.[0-9]{5,}$`)
)

// timeParser parses timestamps in many layouts. It caches the last layout, text and result, since a
// log usually keeps to one layout and repeats timestamps.
type timeParser struct {
	order   DateOrder
	layouts []string
	layout  string
	text    string
	time    int64
}

// parse returns the time in microseconds since the epoch.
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
	if micros < 0 || micros >= maxTime {
		return 0, fmt.Errorf("time %.64q is not between 1970 and 2200", text)
	}
	p.text = text
	p.time = micros
	return micros, nil
}

// parseEpoch parses a Unix timestamp. It infers from the magnitude whether the number is in
// seconds, milliseconds, microseconds or nanoseconds.
func parseEpoch(text string) (micros int64, ok bool) {
	if len(text) > 4 && text[4] == '-' || len(text) > 2 && text[2] == '/' {
		return 0, false // This is a common date format, so skip the cost of a failed parse.
	}
	digits, fraction, _ := strings.Cut(text, ".")
	whole, err := strconv.ParseUint(digits, 10, 63)
	if err != nil || strings.Trim(fraction, "0123456789") != "" || len(digits) == len("20060102150405") {
		return 0, false
	}
	millionths, _ := strconv.ParseInt((fraction + "000000")[:6], 10, 64)
	n := int64(whole)
	switch {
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

// layouts returns the time layouts to try. The only zone abbreviations in them are UTC and GMT,
// since the others are ambiguous.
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
	if order == DayFirst || order == MonthFirst {
		dayAndMonth := "2/1/"
		if order == MonthFirst {
			dayAndMonth = "1/2/"
		}
		for _, separator := range []string{"/", "-", "."} {
			prefix := strings.ReplaceAll(dayAndMonth, "/", separator)
			dates = append(dates, prefix+"2006", prefix+"06")
		}
	}
	clocks := []string{"T15:04:05", " 15:04:05", ":15:04:05", "T15:04", " 15:04", " 3:04:05 PM"}
	zones := []string{"", "Z07:00", "Z0700", "Z07", " Z07:00", " Z0700", " UTC", " GMT", " -0700 UTC"}
	for _, date := range dates {
		for _, clock := range clocks {
			for _, zone := range zones {
				all = append(all, date+clock+zone)
			}
		}
	}
	return all
}
