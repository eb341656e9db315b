package redis

import (
	"crypto/sha256"
	"encoding/hex"
	"strconv"

	"github.com/cespare/xxhash/v2"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// This file defines the names of stored keys, so a change here needs a new layoutVersion and a
// migration. docs/operations/stores.md describes the layout.
const (
	layoutVersion = "1"
	// shardCount is the number of Cluster tags, and of hashes for each limit. Fewer shards make a
	// batch cheaper, but make each hash larger and slower to free.
	shardCount = 32
	// fieldSize keeps a field's name within a 16-byte allocation in Redis.
	fieldSize = 14

	// These take the place of a table's name in the keys of tickets, and in the keys that reveal a
	// loss of data (see markerName).
	ticketTable = "tickets"
	markerTable = "own:epoch"
)

// tags holds each shard's Cluster hash tag, as three characters. The tags were chosen to fall in 32
// equal ranges of Cluster slots, so that they spread evenly over any number of primaries.
const tags = "ht4if5hptakmlx9mj8duamnxhe6iw7havazoub3tp2ddcevbjvrcmkjr2blkfsggafwu7vg6bnhc8ajc0kq1fbegpdwd5o94"

// shardOf returns a key's shard. The shard does not depend on the table, so that limits with the
// same `per` have their counters in one Cluster slot.
func shardOf(key *store.Key) uint8 { return uint8(xxhash.Sum64(key.Bytes()) % shardCount) }

// Shard returns the number of the key's shard. Steps are cheaper to apply in one batch if their
// keys have the same shard.
func (s *Store) Shard(key *store.Key) int { return int(shardOf(key)) }

// field is a counter's name within its hash.
type field struct {
	size  uint8
	bytes [fieldSize]byte
}

// fieldOf returns the field of a key: a short key as it is, and otherwise a digest of the key. Only
// a digest has the full size, so the two cannot collide.
func fieldOf(key *store.Key) (f field) {
	text := key.Bytes()
	if len(text) >= fieldSize {
		sum := sha256.Sum256(text)
		text = sum[:]
	}
	f.size = uint8(copy(f.bytes[:], text))
	return f
}

// location identifies a Redis key: a hash of counters, one sliding log, or one set of permits.
type location struct {
	table string
	// kind and period decide how the script reads the key, so they are part of the key's name. No
	// ticket, however altered, can then make the script misread another kind's key.
	kind   algorithm.Kind
	period int64
	shard  uint8
	// counter is set only for the kinds whose counters are keys of their own.
	counter field
}

// locate returns the Redis key that holds the charge's counter.
func locate(c *store.Charge, shard uint8, f field) location {
	at := location{table: c.Table.Name, kind: c.Rule.Kind, shard: shard}
	if at.kind.PeriodInKey() {
		at.period = c.Rule.Period
	}
	if at.kind.HasEntries() {
		at.counter = f
	}
	return at
}

// isBudget reports whether the charge's counter must survive a loss of Redis's data. The counters
// of a candidate policy in shadow need not.
func isBudget(c *store.Charge) bool { return c.Rule.IsBudget() && !c.Table.Trial }

// budgetHash returns the hash that has a budget's counters, or for sliding logs the total of each
// log.
func budgetHash(table *store.Table, rule *algorithm.Rule, shard uint8) location {
	at := locate(&store.Charge{Table: table, Rule: rule}, shard, field{})
	if at.kind == algorithm.SlidingLog {
		at.kind = algorithm.LogRecord
	}
	return at
}

// markerName returns the key of a lane's marker, the hash from which nodes can tell that Redis has
// lost data (see epoch.lua). The key has the tag of the lane's first shard.
func markerName(namespace string, lane int) string {
	// The key uses the kind TicketRecord, because appendName adds no suffix for that kind.
	at := location{table: markerTable, kind: algorithm.TicketRecord, shard: uint8(lane)}
	return at.name(namespace)
}

func (at *location) name(namespace string) string { return string(at.appendName(nil, namespace)) }

func (at *location) appendName(b []byte, namespace string) []byte {
	b = append(b, namespace...)
	b = append(b, ":"+layoutVersion+":{"...)
	b = append(b, tags[3*int(at.shard):][:3]...)
	b = append(b, "}:"...)
	b = append(b, at.table...)
	if at.kind == algorithm.TicketRecord {
		return b
	}
	b = append(b, ':', at.kind.KeyLetter())
	if at.period != 0 {
		b = strconv.AppendInt(b, at.period, 10)
	}
	if at.kind.HasEntries() {
		b = hex.AppendEncode(append(b, ':'), at.counter.bytes[:at.counter.size])
	}
	return b
}
