package engine

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"hash/maphash"
	"slices"
	"strings"
	"time"
	"unsafe"
)

// An ID has 128 bits, in one of two forms. Both are stored data.
//
// A plain ID has a zero, 55 bits of time, and then idBits each of node, cause and serial.
const (
	idBits = 24
	idMask = 1<<idBits - 1
)

// A stamped ID has a one, and then these, with the bit for a degraded answer after the reason.
const (
	timeBits    = 51
	serialBits  = 8
	reasonBits  = 3
	nodeBits    = 20
	versionBits = 10
	causeBits   = 34

	// stampEpoch is the start of 2020, in microseconds. A stamped ID's time runs from then until 2091.
	stampEpoch = 1_577_836_800_000_000
	// VersionCycle is the distance between two versions that a stamp cannot tell apart.
	VersionCycle = 1<<versionBits - 1
)

// ID names a decision by its time and node, which say where to look for it.
// A node that reports to a control plane stamps those of its denials; see Issuer.
type ID struct {
	// Time is in microseconds since the epoch.
	Time int64
	Node uint32
	// Cause stands for a denial's version, limit, key, reason, tenant and route, so that the record
	// of one denial can explain a flood. In a stamped ID it takes an IDReader to compare two.
	Cause  uint64
	Serial uint32
	Stamp  Stamp
}

// Stamp is what a denial's ID says openly. It is zero in a plain ID.
type Stamp struct {
	// Version is 0 for version 0. The others count from 1 to VersionCycle, and then start again.
	Version   uint16
	IsPresent bool
	Degraded  bool
	reason    uint8
}

// stampedReasons may only gain entries, up to seven.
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

// Reason is empty for one that this release does not know.
func (s Stamp) Reason() Reason {
	if s.reason == 0 || int(s.reason) > len(stampedReasons) {
		return ""
	}
	return stampedReasons[s.reason-1]
}

// Append writes the ID as 32 hex digits.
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

func (id ID) String() string { return string(id.Append(make([]byte, 0, 32))) }

// ParseID also takes one that was copied with its header's name, or in quotes.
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
			Cause:  low >> idBits & idMask,
			Serial: uint32(low & idMask),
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

// Instant is Time.
func (id ID) Instant() time.Time { return time.UnixMicro(id.Time).UTC() }

// Cause is the same for a node's denials by one version, limit, key and reason, for one tenant and route.
func (c *Call) Cause() uint64 { return c.cause }

// CauseInID is the part of Cause that a control plane can read from the denial's ID.
func (c *Call) CauseInID() uint64 {
	if c.Decision.ID.Stamp.IsPresent {
		return lowBits(c.cause, causeBits)
	}
	return c.Decision.ID.Cause
}

// nameDenial completes a denial's ID. All that it takes from the request goes through a
// keyed hash, since an end user sees it.
func (e *Engine) nameDenial(c *Call) {
	d := &c.Decision
	var key []byte
	if d.Deciding != nil {
		key = d.Deciding.Key
	} else if d.Reason == UnknownCaller {
		caller := c.policy.Value(&c.evaluation, c.policy.Lookup.By())
		key = unsafe.Slice(unsafe.StringData(caller), len(caller))
	}
	if e.issuer == nil || uint64(d.ID.Time-stampEpoch) >= 1<<timeBits {
		c.cause = e.causeOf(c, maphash.Bytes(e.seed, key))
		d.ID.Cause = c.cause & idMask
		return
	}
	keyDigest := e.issuer.secret.digest(key)
	c.cause = e.causeOf(c, keyDigest)
	e.issuer.stamp(c, e.Plan(), keyDigest)
}

func (e *Engine) causeOf(c *Call, keyDigest uint64) uint64 {
	d := &c.Decision
	cause := struct {
		Labels
		reason                      Reason
		degraded                    bool
		table, guarantee, keyDigest uint64
	}{reason: d.Reason, degraded: d.Degraded, keyDigest: keyDigest}
	cause.Version = d.PolicyVersion
	if e.observer != nil {
		cause.Labels = c.Labels()
	}
	if l := d.Deciding; l != nil {
		cause.table = l.Limit.Table.ID
		if l.Own != nil {
			cause.guarantee = l.Own.Table.ID
		}
	}
	return maphash.Comparable(e.seed, cause)
}
