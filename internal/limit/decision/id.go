package decision

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"slices"
	"strings"
	"time"
)

// An ID has 128 bits, in one of two forms. A stamped ID also encodes why a request was denied, and
// a plain ID does not. Both forms are stored formats.
//
// From the top, a plain ID has a 0 bit, 55 bits of time, and then idBits each of node, cause and
// serial number.
const (
	idBits = 24
	// IDMask selects the bits that a plain ID keeps of its Node, its Cause and its Serial.
	IDMask = 1<<idBits - 1
)

// From the top, a stamped ID has a 1 bit, and then fields of these widths in this order. One more
// bit, after the reason, marks a degraded decision.
const (
	timeBits    = 51
	serialBits  = 8
	reasonBits  = 3
	nodeBits    = 20
	versionBits = 10
	causeBits   = 34

	// stampEpoch is the start of 2020, in Unix microseconds. The time in a stamped ID counts from
	// then, and runs out in 2091.
	stampEpoch = 1_577_836_800_000_000
	// VersionCycle is how far apart two policy versions are when they get the same Stamp.Version.
	VersionCycle = 1<<versionBits - 1
)

// ID names a decision by its time and node, which say where to look for its record. A node that
// reports to a control plane also encodes the cause of a denial in its ID, which is then called
// stamped; see Issuer.
type ID struct {
	// Time is when the decision was made, in microseconds since the epoch.
	Time int64
	// Node is a random number that identifies the node's process. It changes at each restart.
	Node uint32
	// Cause is a digest of a denial's version, limit, key, reason, tenant and route, so that the
	// record of one denial can explain a flood of similar denials. Only an IDReader can compare the
	// causes of two stamped IDs.
	Cause uint64
	// Serial tells apart a node's decisions of one microsecond.
	Serial uint32
	Stamp  Stamp
}

// SetPlain fills in a zero ID without stamping it. The serial number tells apart a node's decisions
// of one microsecond. Its high bits go in Cause, which a denial later overwrites.
func (id *ID) SetPlain(now int64, node, serial uint32) {
	id.Time = now
	id.Node = node
	id.Cause = uint64(serial >> idBits)
	id.Serial = serial & IDMask
}

// CanBeStamped reports whether the ID's time is in the range that a stamped ID can hold.
func (id *ID) CanBeStamped() bool { return uint64(id.Time-stampEpoch) < 1<<timeBits }

// StampedCause returns the bits of a denial's cause that a stamped ID has room for.
func StampedCause(cause uint64) uint64 { return lowBits(cause, causeBits) }

// Stamp is the part of a denial's ID that anyone can read without the node's secret: the policy
// version, the reason, and whether the decision was degraded. It is zero if the ID is not stamped.
type Stamp struct {
	// Version is 0 for policy version 0. Other versions count from 1 to VersionCycle, and then
	// start again at 1.
	Version uint16
	// IsPresent is true if the ID has a stamp, so that the other fields are valid.
	IsPresent bool
	// Degraded is the Decision.Degraded of the denial.
	Degraded bool
	reason   uint8
}

// stampedReasons numbers the reasons from 1. The numbers are stored in IDs, so the list may only
// grow at its end, up to seven entries.
var stampedReasons = [...]Reason{
	LimitExceeded,
	CostTooLarge,
	MissingAttribute,
	UnknownCaller,
	StoreUnavailable,
	Overloaded,
}

func newStamp(d *Decision) Stamp {
	s := Stamp{IsPresent: true, Degraded: d.Degraded, reason: uint8(slices.Index(stampedReasons[:], d.Reason) + 1)}
	if d.PolicyVersion > 0 {
		s.Version = uint16((d.PolicyVersion-1)%VersionCycle + 1)
	}
	return s
}

// Reason returns why the request was denied. It is empty for a plain ID, and for a reason that this
// release does not know.
func (s Stamp) Reason() Reason {
	if s.reason == 0 || int(s.reason) > len(stampedReasons) {
		return ""
	}
	return stampedReasons[s.reason-1]
}

// Append appends the ID to b as 32 hex digits, and returns the extended slice.
func (id ID) Append(b []byte) []byte {
	high := uint64(id.Time)<<8 | uint64(id.Node)>>16
	low := uint64(id.Node)<<(2*idBits) | id.Cause<<idBits | uint64(id.Serial)
	if id.Stamp.IsPresent {
		high = 1<<timeBits | uint64(id.Time-stampEpoch)
		high = high<<serialBits | uint64(id.Serial)
		high = (high<<reasonBits | uint64(id.Stamp.reason)) << 1
		if id.Stamp.Degraded {
			high |= 1
		}
		low = (uint64(id.Node)<<versionBits|uint64(id.Stamp.Version))<<causeBits | id.Cause
	}
	var raw [16]byte
	binary.BigEndian.PutUint64(raw[:], high)
	binary.BigEndian.PutUint64(raw[8:], low)
	return hex.AppendEncode(b, raw[:])
}

// String returns the ID as 32 hex digits.
func (id ID) String() string { return string(id.Append(make([]byte, 0, 32))) }

// ParseID reads an ID from its 32 hex digits. It also accepts an ID that was copied together with
// its header's name, or in quotes.
func ParseID(text string) (ID, error) {
	digits := strings.Trim(strings.TrimSpace(text[strings.LastIndexByte(text, ':')+1:]), `"',`)
	raw, err := hex.DecodeString(digits)
	if err != nil || len(raw) != 16 {
		return ID{}, errors.New(
			"a decision's id has 32 hex digits; it is in a denial's Weir-Decision-Id header, and in the id of its answer",
		)
	}
	high := binary.BigEndian.Uint64(raw)
	low := binary.BigEndian.Uint64(raw[8:])
	if high>>63 == 0 {
		return ID{
			Time:   int64(high >> 8),
			Node:   uint32(high&0xff<<16 | low>>(2*idBits)),
			Cause:  low >> idBits & IDMask,
			Serial: uint32(low & IDMask),
		}, nil
	}
	return ID{
		Time:   stampEpoch + int64(lowBits(high>>(serialBits+reasonBits+1), timeBits)),
		Node:   uint32(low >> (versionBits + causeBits)),
		Cause:  lowBits(low, causeBits),
		Serial: uint32(lowBits(high>>(reasonBits+1), serialBits)),
		Stamp: Stamp{
			Version:   uint16(lowBits(low>>causeBits, versionBits)),
			IsPresent: true,
			Degraded:  high&1 == 1,
			reason:    uint8(lowBits(high>>1, reasonBits)),
		},
	}, nil
}

// MarshalText implements encoding.TextMarshaler.
func (id ID) MarshalText() ([]byte, error) { return id.Append(nil), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (id *ID) UnmarshalText(text []byte) (err error) {
	*id, err = ParseID(string(text))
	return err
}

// Instant returns the time of the decision, in UTC.
func (id ID) Instant() time.Time { return time.UnixMicro(id.Time).UTC() }
