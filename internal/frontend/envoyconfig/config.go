// Package envoyconfig reads the configuration files of envoyproxy/ratelimit, and
// matches descriptors against them.
package envoyconfig

import (
	"slices"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// Unit is a window's length, by its name in upper case.
type Unit string

// Units lists them, shortest first.
func Units() []string { return []string{"SECOND", "MINUTE", "HOUR", "DAY", "WEEK", "MONTH", "YEAR"} }

// Length is 0 for an unknown unit. Windows align to the epoch, not to the calendar.
func (u Unit) Length() time.Duration {
	if i := slices.Index(Units(), string(u)); i >= 0 {
		return lengths()[i]
	}
	return 0
}

func lengths() []time.Duration {
	const day = 24 * time.Hour
	return []time.Duration{time.Second, time.Minute, time.Hour, day, 7 * day, 30 * day, 365 * day}
}

// UnitOf is empty for a length that the protocol has no unit for.
func UnitOf(length time.Duration) Unit {
	if i := slices.Index(lengths(), length); i >= 0 {
		return Unit(Units()[i])
	}
	return ""
}

// Config is immutable once loaded.
type Config struct {
	Domains  map[string]*Domain
	Warnings []string
}

// Tables lists each table that a limit of the files counts in, with that limit's rule.
func (c *Config) Tables() (tables []store.Counted) {
	var visit func(*node)
	visit = func(n *node) {
		if l := n.limit; l != nil && !l.Unlimited && l.PerUnit > 0 {
			tables = append(tables, store.Counted{Table: l.Table, Rule: &l.Rule})
		}
		for _, child := range n.children {
			visit(child)
		}
	}
	for _, d := range c.Domains {
		visit(&d.root)
	}
	return tables
}

// Domain is a tree of descriptors.
type Domain struct {
	Name string
	// Label stands for all of its limits, among those of a policy.
	Label string
	root  node
	// tables has one for each unit, whichever limit counts: an edit to the files
	// then keeps what was used, and a batch touches few hashes in Redis.
	tables map[Unit]*store.Table
}

// Limit is a descriptor's rate_limit, with its switches.
type Limit struct {
	Name      string
	PerUnit   uint32
	Unit      Unit
	Unlimited bool
	Replaces  []string
	Shadow    bool
	Quota     bool
	Metadata  map[string]any
	// Path names the limit as the file does, as in tenant.plan_free.
	Path string

	Table *store.Table
	Rule  algorithm.Rule

	detailed bool
	// steps leads from the root to the limit. It is nil for a descriptor's own.
	steps []*node
}

// Entry is a key and a value.
type Entry struct{ Key, Value string }

type node struct {
	Entry
	limit    *Limit
	children map[Entry]*node
	// wildcards are in file order.
	wildcards []*node
	// pieces are what lies between the stars of a wildcard.
	pieces []string
	// starInKey makes the pattern one over key_value.
	starInKey, shared, valueToMetric bool
}

func newDomain(name string) *Domain {
	d := &Domain{Name: name, Label: "envoy:" + name, tables: map[Unit]*store.Table{}}
	for _, unit := range Units() {
		d.tables[Unit(unit)] = store.NewTable(store.Envoy, name, unit)
	}
	return d
}

// NewLimit is the limit that a descriptor states for itself, or nil if the unit is unknown.
func (d *Domain) NewLimit(perUnit uint32, unit Unit) *Limit {
	if d.tables[unit] == nil {
		return nil
	}
	return &Limit{
		PerUnit: perUnit, Unit: unit, Table: d.tables[unit], detailed: true,
		Rule: algorithm.Rule{Kind: algorithm.FixedWindow, Limit: int64(perUnit), Period: unit.Length().Microseconds()},
	}
}

func (e Entry) String() string {
	if e.Value == "" {
		return e.Key
	}
	return e.Key + "_" + e.Value
}
