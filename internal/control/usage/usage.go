// Package usage stores how many tokens and how much money the calls to language models have used,
// by the hour. usage.go records what nodes report, and report.go sums it.
package usage

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/state"
)

const (
	// KeptHours is how long usage is kept.
	KeptHours = 400 * 24
	// maxNameSize bounds the name of a tenant, model, route, upstream or unit, in bytes.
	maxNameSize = 256
	// maxCount keeps a faulty report from making a sum overflow.
	maxCount = 1e16
)

// HourOf returns the number of whole hours from 1970 to t, which is how usage stores a time.
func HourOf(t time.Time) int64 { return t.Unix() / 3600 }

// countColumns returns the columns of model_usage that are summed.
func countColumns() []string {
	return []string{"calls", "estimated", "input", "cached", "cache_write", "output", "money"}
}

// Record adds the batches that it has not seen before, and deletes old usage. It clamps faulty
// values in place of refusing them, since a node would send a refused batch again for ever.
func Record(tx *state.Tx, batches []fleet.UsageBatch) {
	sums := map[fleet.UsageKey]fleet.UsageCounts{}
	for _, b := range batches {
		if !acceptBatch(tx, db.StorableName(b.Source), b.Number) {
			continue
		}
		for _, u := range b.Rows {
			for _, name := range []*string{&u.Tenant, &u.Model, &u.Route, &u.Upstream, &u.Unit} {
				*name = db.Storable(*name, maxNameSize)
			}
			counts := []*int64{&u.Calls, &u.Estimated, &u.Input, &u.Cached, &u.CacheWrite, &u.Output, &u.Money}
			for _, n := range counts {
				*n = min(max(*n, 0), maxCount)
			}
			sums[u.UsageKey] = sums[u.UsageKey].Plus(u.UsageCounts)
		}
	}
	if len(sums) == 0 {
		return
	}
	for keys := range slices.Chunk(slices.Collect(maps.Keys(sums)), 25) {
		addSums(tx, keys, sums)
	}
	oldest := HourOf(tx.Now) - KeptHours
	tx.Exec(`DELETE FROM model_usage WHERE hour < $1`, oldest)
	tx.Exec(`DELETE FROM usage_sources WHERE hour < $1`, oldest)
}

// acceptBatch reports whether a source's numbered batch is new, and if so remembers the number.
func acceptBatch(tx *state.Tx, source string, number int64) bool {
	var last int64
	tx.Get(`SELECT number FROM usage_sources WHERE source = $1`, []any{source}, &last)
	if number <= last {
		return false
	}
	const upsert = `INSERT INTO usage_sources (source, number, hour) VALUES ($1, $2, $3)
		ON CONFLICT (source) DO UPDATE SET number = excluded.number, hour = excluded.hour`
	tx.Exec(upsert, source, number, HourOf(tx.Now))
	return true
}

// addSums adds the sums of the given keys to the stored usage, in one statement.
func addSums(tx *state.Tx, keys []fleet.UsageKey, sums map[fleet.UsageKey]fleet.UsageCounts) {
	var rows, additions []string
	var args []any
	for _, k := range keys {
		c := sums[k]
		values := []any{
			k.Hour, k.Tenant, k.Model, k.Route, k.Upstream, k.Unit,
			c.Calls, c.Estimated, c.Input, c.Cached, c.CacheWrite, c.Output, c.Money,
		}
		var placeholders []string
		for _, value := range values {
			args = append(args, value)
			placeholders = append(placeholders, fmt.Sprint("$", len(args)))
		}
		rows = append(rows, "("+strings.Join(placeholders, ", ")+")")
	}
	for _, column := range countColumns() {
		additions = append(additions, fmt.Sprintf("%[1]s = model_usage.%[1]s + excluded.%[1]s", column))
	}
	const key = "hour, tenant, model, route, upstream, unit"
	const upsert = `INSERT INTO model_usage (%[1]s, %[2]s) VALUES %[3]s ON CONFLICT (%[1]s) DO UPDATE SET %[4]s`
	counts := strings.Join(countColumns(), ", ")
	tx.Exec(fmt.Sprintf(upsert, key, counts, strings.Join(rows, ", "), strings.Join(additions, ", ")), args...)
}
