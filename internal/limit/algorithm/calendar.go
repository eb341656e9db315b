package algorithm

import "time"

// Calendar says what a fixed window aligns to. Its values are stored in tickets.
type Calendar uint8

const (
	// Epoch aligns windows to multiples of the period since the Unix epoch.
	Epoch Calendar = iota
	// Day begins a window at each midnight in the rule's time zone.
	Day
	// Week begins a window on each Monday in the rule's time zone.
	Week
	// Month begins a window on the first day of each month in the rule's time zone.
	Month
)

// WindowEnd returns the end of the fixed window that contains the instant now.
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
			weekday := time.Date(year, month, day, 0, 0, 0, 0, time.UTC).Weekday()
			sinceMonday := int(weekday+6) % 7
			day += 7 - sinceMonday
		default:
			month++
			day = 1
		}
		// Where clocks go back over midnight, the next date may have begun once already.
		if end := firstInstant(year, month, day, r.Zone).UnixMicro(); end > now {
			return end
		}
	}
}

// firstInstant returns the instant at which a date first begins in a zone. time.Date promises
// nothing where a clock change skips or repeats midnight, so this function walks the zone's
// offsets.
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
