package store

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"strings"

	"github.com/weirhq/weir/internal/limit/algorithm"
)

// Scope keeps apart counters of one limit name that must not mix.
type Scope string

// The scopes.
const (
	Live      Scope = "live"
	Candidate Scope = "candidate"
	Envoy     Scope = "envoy"
	// Own has what Weir counts for itself.
	Own Scope = "own"
)

const (
	homePrefix = "home."
	// homeEnd is in no region's name.
	homeEnd = "/"
)

// HomeIn is Live for counters that only one region keeps.
func HomeIn(region string) Scope { return Scope(homePrefix + region) }

// Table is the set of counters of one limit. With a Key, and the store's
// namespace, it names a counter.
type Table struct {
	// Name is scope:limit:shape, for people who look into the store.
	Name string
	// ID is a digest of Name, and never zero.
	ID uint64
	// Trial says that the counters are a candidate's in shadow, and decide no answer.
	Trial bool
}

// NewTable names a limit's counters. shape holds whatever gives them their
// meaning: a limit whose shape changes starts afresh.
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

// InTrial names the twins of a limit's counters for one run in shadow. They have the same home.
func (t *Table) InTrial(limit, run string) *Table {
	scope := Candidate
	if home := t.Home(); home != "" {
		scope = HomeIn(home+homeEnd) + Candidate
	}
	return NewTable(scope, limit, t.Name+" "+run)
}

// Home is the only region that keeps the counters, or empty.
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

// Counter names one within a namespace.
type Counter struct {
	Table uint64
	Key   Key
}

// Counter is the one that the charge names.
func (c *Charge) Counter() Counter { return Counter{c.Table.ID, c.Key} }

// Key tells a table's counters apart. It is a plain value, so that deciding
// allocates nothing and a long attribute costs no memory.
type Key struct {
	size  uint8
	bytes [keySize]byte
}

const keySize = 38

// Set keeps text as it is if it is short, and else its SHA-256 digest, padded
// to a size that no short text has.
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

// Bytes is the stored form of the key.
func (k *Key) Bytes() []byte { return k.bytes[:k.size] }

// Restore sets the key from what Bytes gave, and reports whether it could.
func (k *Key) Restore(stored []byte) bool {
	*k = Key{}
	k.size = uint8(copy(k.bytes[:], stored))
	return len(stored) <= keySize
}
