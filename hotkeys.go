package weir

import "errors"

// HotKey is one of a limit's heaviest keys in this process, over the last 10 to
// 20 seconds. Amounts are in the limit's unit.
type HotKey struct {
	Limit string
	// Key is for people to read, as in "tenant=acme user=alice".
	Key                        string
	PerSecond, DeniedPerSecond float64

	// Leased is what this process holds of a leased limit, and MaxError what all together may.
	Leased, MaxError float64

	// Share is this region's part of a split limit, from 0 to 1. All regions have
	// used GlobalUsed of GlobalLimit, and up to about GlobalError more since they last said.
	Share, GlobalUsed, GlobalLimit, GlobalError float64
}

// HotKeys lists up to ten keys for each limit of a limiter made by [New], the heaviest first.
func (l *Limiter) HotKeys() ([]HotKey, error) {
	if l.engine == nil {
		return nil, errors.New("weir: a connected limiter's hot keys are its node's")
	}
	var keys []HotKey
	for _, key := range l.engine.Status().Keys {
		keys = append(keys, HotKey(key))
	}
	return keys, nil
}
