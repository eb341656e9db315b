package memory

import (
	"encoding/binary"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// snapshotHeader is the first line of the snapshot, which is a journal in which each frame's Stamp
// is the store's clock at the save. A later record of a counter replaces an earlier record.
const snapshotHeader = "weir counters 1\n"

// A record's flags hold its pool from bit 1, and these values from bit 9. A release that does not
// know these values ignores those bits.
const (
	savedOwn        = 1 << 9
	savedStanding   = 1 << 10
	savedBirthShift = 11
	savedIdleShift  = 13
	savedGradeShift = 16
)

// condensedTable takes the place of the table's ID in the record of an evicted counter's small copy
// (algorithm.Condensed). No Table has an even ID.
const condensedTable = 2

// savedFlags returns the flags of a slot's record.
func savedFlags(s *slot) int64 {
	flags := int64(s.pool()) << poolShift
	if s.pool() == ownPool {
		flags = savedOwn
	}
	st := s.standing()
	flags |= savedStanding
	flags |= int64(st.birth) << savedBirthShift
	flags |= int64(st.idle) << savedIdleShift
	flags |= int64(st.grade) << savedGradeShift
	return flags
}

func appendRecord(b []byte, table uint64, flags int64, key []byte, c *algorithm.Counter) []byte {
	b = binenc.Ints(b, int64(table), flags)
	b = binenc.Text(b, key)
	b = binenc.Ints(b, c.State[:]...)
	b = binenc.Ints(b, int64(len(c.Entries)))
	for _, entry := range c.Entries {
		b = binenc.Ints(b, entry.At, entry.Value)
	}
	return b
}

func appendCondensed(b []byte, name fingerprint, c algorithm.Condensed) []byte {
	var key [8]byte
	binary.LittleEndian.PutUint64(key[:], uint64(name))
	record := algorithm.Counter{State: algorithm.State{c.Expires, int64(c.Used), int64(c.Previous)}}
	return appendRecord(b, condensedTable, int64(sparePool)<<poolShift, key[:], &record)
}

// These are the values of the skipSavedShard parameter of appendSlots.
const (
	always        = false
	onlyIfUnsaved = true
)

// appendSlots appends the records of the chosen slots to b, and marks those slots saved. It takes
// the shard's lock itself.
func (sh *shard) appendSlots(b []byte, chosen func(*slot) bool, skipSavedShard bool) []byte {
	sh.Lock()
	defer sh.Unlock()
	if skipSavedShard && !sh.unsaved {
		return b
	}
	sh.unsaved = false
	var c algorithm.Counter
	for i := range sh.slots {
		s := &sh.slots[i]
		if !chosen(s) {
			sh.unsaved = sh.unsaved || s.flags&flagUnsaved != 0
			continue
		}
		s.flags &^= flagUnsaved
		sh.load(s, &c)
		b = appendRecord(b, s.table, savedFlags(s), s.key.Bytes(), &c)
	}
	return b
}

// decodeRecords loads the records of one frame into the store. It reports false if they are
// malformed.
func (s *Store) decodeRecords(records []byte, savedAt int64) bool {
	for r := binenc.NewReader(records); r.More(); {
		table := uint64(r.Int())
		flags := r.Int()
		var key store.Key
		var c algorithm.Counter
		keyOK := key.Restore(r.Text())
		for i := range c.State {
			c.State[i] = r.Int()
		}
		for range r.Count() {
			c.Entries = append(c.Entries, algorithm.Entry{At: r.Int(), Value: r.Int()})
		}
		if r.Failed() || !keyOK || pool(flags>>poolShift) > sparePool {
			return false
		}
		if table != condensedTable {
			s.restoreCounter(s.locate(table, &key), &c, flags, savedAt)
			continue
		}
		if len(key.Bytes()) != 8 {
			return false
		}
		name := fingerprint(binary.LittleEndian.Uint64(key.Bytes()))
		condensed := algorithm.Condensed{Expires: c.State[0], Used: float32(c.State[1]), Previous: float32(c.State[2])}
		s.spent.add(name, condensed, savedAt)
	}
	return true
}

// restoreCounter puts a counter or ticket from the snapshot into the store, with its pool and its
// rank for eviction.
func (s *Store) restoreCounter(p place, c *algorithm.Counter, flags, savedAt int64) {
	in := pool(flags >> poolShift)
	hasStanding := flags&savedStanding != 0
	// An older snapshot, without savedStanding, does not mark ownPool either. Recognise its
	// counters of the kind algorithm.Note by their form.
	isUnmarkedNote := !hasStanding && in == enforcedPool && p.table != ticketTable && c.IsNote()
	if flags&savedOwn != 0 || isUnmarkedNote {
		in = ownPool
	}
	found := s.shards[p.shard].find(p.hash, p.table, p.key)
	kept := s.put(&p, found, c, savedAt, in)
	switch {
	case kept == nil:
	case hasStanding:
		kept.setStanding(standing{
			grade: grade(flags >> savedGradeShift),
			birth: uint8(flags>>savedBirthShift) & lastBirth,
			idle:  uint8(flags>>savedIdleShift) & maxIdle,
		})
	case p.table != ticketTable:
		kept.grade = gradeOfAmount(c.Amount(savedAt))
	}
}
