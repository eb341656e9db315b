package store

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"strings"

	"github.com/weirhq/weir/internal/limit/algorithm"
)

// Scope is the first part of a table's name. It keeps apart the counters of limits that have the
// same name but must not share usage.
type Scope string

// These are the scopes that do not depend on a region.
const (
	// Live is the scope of the limits of the policy in force.
	Live Scope = "live"
	// Candidate is the scope of the limits of a candidate policy that runs in shadow.
	Candidate Scope = "candidate"
	// Envoy is the scope of the limits of Envoy's configuration files.
	Envoy Scope = "envoy"
	// Own is the scope of the counters that Weir keeps for itself, such as heartbeats.
	Own Scope = "own"
)

const (
	homePrefix = "home."
	// homeEnd ends the region's name within a scope. No region's name contains it.
	homeEnd = "/"
)

// HomeIn returns the scope that replaces Live for counters that only that region keeps.
func HomeIn(region string) Scope { return Scope(homePrefix + region) }

// Table is the set of counters of one limit. A Table, a Key and the store's namespace together name
// a counter. A Table never changes, so goroutines may share it.
type Table struct {
	// Name has the form scope:limit:shape, so that people who look into the store can read it.
	Name string
	// ID is a digest of Name, and never zero.
	ID uint64
	// Trial says that the counters belong to a candidate policy in shadow, and so affect no
	// response.
	Trial bool
}

// NewTable returns the table of a limit's counters. shape holds every setting that gives the
// counters their meaning, so a limit whose shape changes gets a new, empty table.
func NewTable(scope Scope, limit, shape string) *Table {
	sum := sha256.Sum256([]byte(shape))
	return TableNamed(string(scope) + ":" + limit + ":" + hex.EncodeToString(sum[:5]))
}

// TableNamed returns the table with that Name.
func TableNamed(name string) *Table {
	sum := sha256.Sum256([]byte(name))
	scope, _, _ := strings.Cut(name, ":")
	return &Table{
		Name:  name,
		ID:    binary.BigEndian.Uint64(sum[:]) | 1,
		Trial: scope == string(Candidate) || strings.HasSuffix(scope, homeEnd+string(Candidate)),
	}
}

// InTrial returns the table in which a candidate policy counts the limit during one run in shadow.
// The result has the same home region as t.
func (t *Table) InTrial(limit, run string) *Table {
	scope := Candidate
	if home := t.Home(); home != "" {
		scope = HomeIn(home+homeEnd) + Candidate
	}
	return NewTable(scope, limit, t.Name+" "+run)
}

// Home returns the only region that keeps the table's counters, or "" if the table has no home
// region.
func (t *Table) Home() string {
	rest, ok := strings.CutPrefix(t.Name, homePrefix)
	if !ok {
		return ""
	}
	region, _, _ := strings.Cut(rest, ":")
	region, _, _ = strings.Cut(region, homeEnd)
	return region
}

// Counted is a table that a policy in force charges, with a rule that it is charged under.
type Counted struct {
	Table *Table
	Rule  *algorithm.Rule
}

// Counter identifies a counter within a namespace, by its table's ID and its key. It can be a map
// key.
type Counter struct {
	Table uint64
	Key   Key
}

// Counter returns the identity of the charge's counter.
func (c *Charge) Counter() Counter { return Counter{c.Table.ID, c.Key} }

// Key identifies a counter within its table. It is a value of fixed size, so that a decision
// allocates nothing and a long attribute takes no extra memory.
type Key struct {
	size  uint8
	bytes [keySize]byte
}

const keySize = 38

// Set sets the key from text. A short text is kept as it is. A long text is replaced by its SHA-256
// digest, padded to a size that no short text has.
func (k *Key) Set(text []byte) {
	*k = Key{}
	if len(text) < keySize {
		k.size = uint8(copy(k.bytes[:], text))
		return
	}
	sum := sha256.Sum256(text)
	copy(k.bytes[:], sum[:])
	k.size = keySize
}

// Bytes returns the stored form of the key. The result shares the key's memory.
func (k *Key) Bytes() []byte { return k.bytes[:k.size] }

// Restore sets the key from the result of Bytes. It reports false if stored is too long to be a
// key.
func (k *Key) Restore(stored []byte) bool {
	*k = Key{}
	k.size = uint8(copy(k.bytes[:], stored))
	return len(stored) <= keySize
}
