package weir

import "errors"

// HotKey describes one of the busiest keys of a limit, as this process saw it over the last 10 to
// 20 seconds. Amounts are in the limit's unit.
type HotKey struct {
	// Limit is the name of the limit.
	Limit string
	// Key describes the key for people to read, as in "tenant=acme user=alice".
	Key string
	// PerSecond is the key's traffic, admitted or not.
	PerSecond float64
	// DeniedPerSecond is the part of PerSecond that was denied.
	DeniedPerSecond float64

	// Leased is how much of the key's quota this process has taken from the store in advance. It
	// is zero unless the limit has "accuracy: leased".
	Leased float64
	// MaxError is the most that all processes together may have leased of the key's quota.
	MaxError float64

	// Share is this region's part of the key's quota, from 0 to 1. Share and the fields below are
	// set only for a limit that is split between regions.
	Share float64
	// GlobalUsed is how much all regions have used, according to their latest reports.
	GlobalUsed float64
	// GlobalLimit is the quota of all regions together.
	GlobalLimit float64
	// GlobalError estimates how much more the regions may have used since those reports.
	GlobalError float64
}

// HotKeys returns up to ten of the busiest keys of each limit, the busiest first. It returns an
// error for a limiter made by [Connect], whose keys are tracked by its nodes.
func (l *Limiter) HotKeys() ([]HotKey, error) {
	if l.engine == nil {
		return nil, errors.New("weir: a connected limiter has no hot keys of its own; read them from its node")
	}
	var keys []HotKey
	for _, key := range l.engine.Status().Keys {
		keys = append(keys, HotKey(key))
	}
	return keys, nil
}
