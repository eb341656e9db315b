package policy

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
)

// These times are in microseconds.
const (
	second    = 1_000_000
	day       = 86_400 * second
	maxPeriod = 366 * day
)

// Rate is an amount per period, such as 60/min.
type Rate struct {
	Amount amount.Decimal
	// Period is in microseconds, with 30 days to a month.
	Period int64
	// calendar is set if the period was written as one day, week or month.
	calendar algorithm.Calendar
}

// valueError says what is wrong with a value, and how to correct it.
type valueError struct{ message, suggestion string }

var (
	quantityPattern = regexp.MustCompile(`^(-?[0-9][0-9_]*(?:\.[0-9]*)?(?:e[-+]?[0-9]+)?|\.[0-9]+)\s*([kKMG]?)$`)
	rateSeparator   = regexp.MustCompile(`\s*/\s*|\s+(?i:per)\s+`)
	spanPattern     = regexp.MustCompile(`^([0-9]*\.?[0-9]+)?\s*([A-Za-z]+)$`)
)

// parseQuantity reads a number such as 60, 0.2, 10k or 5M.
func parseQuantity(text string) (amount.Decimal, *valueError) {
	parts := quantityPattern.FindStringSubmatch(strings.TrimSpace(text))
	if parts == nil {
		return amount.Decimal{}, &valueError{
			fmt.Sprintf("%.64q is not a number", text),
			"write it like 60, 0.5, 10k or 5M, with no thousands separator",
		}
	}
	var exponent string
	switch parts[2] {
	case "k", "K":
		exponent = "e3"
	case "M":
		exponent = "e6"
	case "G":
		exponent = "e9"
	}
	n, err := amount.Parse(strings.ReplaceAll(parts[1], "_", "") + exponent)
	if err != nil {
		return n, &valueError{fmt.Sprintf("%.64q %v", text, err), "write a number from 0 to 1e15"}
	}
	return n, nil
}

// timeUnit is a length of time in microseconds, with its calendar period if it is a day, week or
// month.
type timeUnit struct {
	length   int64
	calendar algorithm.Calendar
}

// timeUnits returns the units of time by each of their names.
func timeUnits() map[string]timeUnit {
	byNames := map[string]timeUnit{
		"ms millisecond milliseconds": {length: 1000},
		"s sec secs second seconds":   {length: second},
		"m min mins minute minutes":   {length: 60 * second},
		"h hr hrs hour hours":         {length: 3600 * second},
		"d day days":                  {day, algorithm.Day},
		"w wk week weeks":             {7 * day, algorithm.Week},
		"mo month months":             {30 * day, algorithm.Month},
	}
	units := map[string]timeUnit{}
	for names, unit := range byNames {
		for name := range strings.FieldsSeq(names) {
			units[name] = unit
		}
	}
	return units
}

// parseSpan reads a length of time such as s, 30s, 15 min, month or 1h30m.
func (p *parser) parseSpan(text string) (timeUnit, *valueError) {
	text = strings.TrimSpace(text)
	outOfRange := &valueError{fmt.Sprintf("%.64q is out of range", text), "write whole microseconds, up to 366 days"}
	parts := spanPattern.FindStringSubmatch(text)
	if parts == nil {
		d, err := time.ParseDuration(text)
		if err != nil {
			return timeUnit{}, &valueError{
				fmt.Sprintf("%.64q is not a length of time", text),
				"write it like 500ms, 30s, 15min, 2h, day, week or month",
			}
		}
		if d < 0 || d%time.Microsecond != 0 || d.Microseconds() > maxPeriod {
			return timeUnit{}, outOfRange
		}
		return timeUnit{length: d.Microseconds()}, nil
	}
	if parts[2] == "M" {
		return timeUnit{}, &valueError{`"M" could be minute or month`, "write min or month"}
	}
	unit, ok := p.timeUnits[strings.ToLower(parts[2])]
	if !ok {
		suggestion := "use ms, s, min, h, day, week or month"
		meant, isClose := yamlfile.Nearest(parts[2], slices.Sorted(maps.Keys(p.timeUnits)))
		if isClose && len(meant) > 3 {
			suggestion = fmt.Sprintf("did you mean %q?", meant)
		}
		return unit, &valueError{fmt.Sprintf("unknown unit of time %.64q", parts[2]), suggestion}
	}
	if parts[1] == "" || parts[1] == "1" {
		return unit, nil
	}
	count, err := amount.Parse(parts[1])
	if err != nil || count.Float()*float64(unit.length) > maxPeriod || count.Digits > (1<<62)/unit.length {
		return unit, outOfRange
	}
	length, err := amount.Decimal{Digits: count.Digits * unit.length, Decimals: count.Decimals}.In(0)
	if err != nil {
		return unit, outOfRange
	}
	return timeUnit{length: length}, nil
}

// ParseSpan parses a length of time as a policy writes it, such as 30s, 15min or week. Its error
// has the form "cause; remedy".
func ParseSpan(text string) (time.Duration, error) {
	unit, wrong := (&parser{timeUnits: timeUnits()}).parseSpan(text)
	if wrong != nil {
		return 0, fmt.Errorf("%s; %s", wrong.message, wrong.suggestion)
	}
	return time.Duration(unit.length) * time.Microsecond, nil
}

// SpanWords returns a length of time in words, such as "30 days".
func SpanWords(d time.Duration) string { return spanWords(d.Microseconds()) }

// NewRate parses a rate as a policy writes it, such as "60/min". Its error has the form
// "cause; remedy".
func NewRate(text string) (Rate, error) {
	rate, wrong := (&parser{timeUnits: timeUnits()}).parseRate(text)
	if wrong != nil {
		return Rate{}, fmt.Errorf("%s; %s", wrong.message, wrong.suggestion)
	}
	return rate, nil
}

// PerSecond returns the rate's amount for one second.
func (r Rate) PerSecond() float64 { return r.Amount.Float() * second / float64(r.Period) }

// ParseRate is like NewRate, but returns the amount for one second.
func ParseRate(text string) (perSecond float64, err error) {
	rate, err := NewRate(text)
	if err != nil {
		return 0, err
	}
	return rate.PerSecond(), nil
}

func (p *parser) parseRate(text string) (Rate, *valueError) {
	parts := rateSeparator.Split(text, -1)
	if len(parts) != 2 {
		return Rate{}, &valueError{
			fmt.Sprintf("%.64q is not a rate", text),
			"write N/period, like 20/s, 60/min or 10k/day",
		}
	}
	n, wrong := parseQuantity(parts[0])
	if wrong != nil {
		return Rate{}, wrong
	}
	period, wrong := p.parseSpan(parts[1])
	if wrong == nil && period.length < 1000 {
		wrong = &valueError{"the period is shorter than a millisecond", "write the rate for a second instead"}
	}
	return Rate{n, period.length, period.calendar}, wrong
}

// ReadSpan reads a length of time from a node of another YAML file, in the forms of ParseSpan or as
// 0. It returns fallback for an absent or invalid value, and records a problem with r for an
// invalid one. what names the value in that problem.
func ReadSpan(r *yamlfile.Reader, n *yamlfile.Node, what string, fallback time.Duration) time.Duration {
	text, ok := r.Text(n, what)
	if !ok {
		return fallback
	}
	if text == "0" {
		return 0
	}
	unit, wrong := (&parser{timeUnits: timeUnits()}).parseSpan(text)
	if wrong != nil {
		r.Fail(n, wrong.suggestion, "%s: %s", what, wrong.message)
		return fallback
	}
	return time.Duration(unit.length) * time.Microsecond
}

// ReadQuantity reads a number such as 0.15 or 1M from a node of another YAML file. It returns
// fallback for an absent or invalid value, and records a problem with r for an invalid one.
func ReadQuantity(r *yamlfile.Reader, n *yamlfile.Node, what string, fallback amount.Decimal) amount.Decimal {
	text, ok := r.Text(n, what)
	if !ok {
		return fallback
	}
	quantity, wrong := parseQuantity(text)
	if wrong != nil {
		r.Fail(n, wrong.suggestion, "%s: %s", what, wrong.message)
		return fallback
	}
	return quantity
}

// ReadPercent reads a percentage from a node of another YAML file, and returns it as a fraction of
// 1. It returns fallback for an absent or invalid value, and records a problem with r for an
// invalid one.
func ReadPercent(r *yamlfile.Reader, n *yamlfile.Node, what string, fallback float64) float64 {
	text, ok := r.Text(n, what)
	if !ok {
		return fallback
	}
	share, wrong := parsePercent(text)
	if wrong != nil {
		r.Fail(n, wrong.suggestion, "%s: %s", what, wrong.message)
		return fallback
	}
	return float64(share) / Whole
}
