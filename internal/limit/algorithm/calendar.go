package algorithm

import "time"

// Calendar says what a fixed window aligns to. Its values are stored in tickets.
type Calendar uint8

// The alignments.
const (
	Epoch Calendar = iota
	Day
	Week // from Monday
	Month
)

// WindowEnd is the end of the fixed window that holds now.
func (r *Rule) WindowEnd(now int64) int64 {
	if now < r.End {
		return r.End
	}
	if r.Calendar == Epoch {
		return now - now%r.Period + r.Period
	}
	local := time.UnixMicro(now).In(r.Zone)
	year, month, day := local.Date()
	for {
		switch r.Calendar {
		case Day:
			day++
		case Week:
			day += 7 - int(time.Date(year, month, day, 0, 0, 0, 0, time.UTC).Weekday()+6)%7
		default:
			month = month + 1
			day = 1
		}
		// Where clocks go back over midnight, the next date may have begun once already.
		if end := firstInstant(year, month, day, r.Zone).UnixMicro(); end > now {
			return end
		}
	}
}

// firstInstant is when a date first begins. time.Date promises nothing where a
// clock change skips or repeats midnight, so this walks the zone's offsets.
func firstInstant(year int, month time.Month, day int, zone *time.Location) time.Time {
	midnight := time.Date(year, month, day, 0, 0, 0, 0, time.UTC)
	for from := midnight.Add(-24 * time.Hour).In(zone); ; {
		_, offset := from.Zone()
		_, until := from.ZoneBounds()
		begins := midnight.Add(-time.Duration(offset) * time.Second)
		if begins.Before(from) {
			return from
		}
		if !until.After(from) || begins.Before(until) {
			return begins
		}
		from = until
	}
}
