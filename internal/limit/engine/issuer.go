package engine

import (
	"crypto/rand"
	"encoding/binary"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/dchest/siphash"

	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	// maxKeyBits is how long the digest of a key is in an ID, unless the policy has so many
	// limits that fewer than minGroupBits would be left.
	maxKeyBits   = 20
	minGroupBits = 6
	// unrecordedBits is the width of a limit's number under version 0.
	unrecordedBits = 12
)

// Identity is what a control plane needs to read the IDs of one run of a node. It is stored data.
type Identity struct {
	Number uint32 `json:"number"`
	// Secret keys the digests in the IDs. Only the node and its control plane may have it.
	Secret []byte `json:"secret"`
	// Unrecorded names the limits that the node has run under version 0, which is a policy file
	// that the control plane could not record. It only grows.
	Unrecorded []string `json:"unrecorded_limits,omitempty"`
}

// Issuer stamps the IDs of a node's denials, so that each can be explained without a record.
// It is safe for concurrent use.
type Issuer struct {
	number uint32
	secret secret
	// numbers has the limits of the policies in use. It is replaced, and never changed.
	numbers atomic.Pointer[map[*policy.Limit]uint32]

	mu         sync.Mutex
	unrecorded []string

	// The padding keeps the writes to serial from slowing the reads above.
	_      [64]byte
	serial atomic.Uint32
}

// NewIssuer returns one with a random number and secret.
func NewIssuer() *Issuer {
	var random [4 + len(secret{})]byte
	_, _ = rand.Read(random[:]) // it never fails
	i := &Issuer{number: binary.BigEndian.Uint32(random[:]) & (1<<nodeBits - 1), secret: secret(random[4:])}
	i.numbers.Store(&map[*policy.Limit]uint32{})
	return i
}

// Identity returns a copy of what the control plane must be told.
func (i *Issuer) Identity() Identity {
	i.mu.Lock()
	defer i.mu.Unlock()
	return Identity{Number: i.number, Secret: slices.Clone(i.secret[:]), Unrecorded: slices.Clone(i.unrecorded)}
}

// secret is a key for SipHash.
type secret [16]byte

func (s *secret) digest(key []byte) uint64 {
	return siphash.Hash(binary.LittleEndian.Uint64(s[:]), binary.LittleEndian.Uint64(s[8:]), key)
}

// pad hides the digest in one ID, so that no one without the secret can tell whether two
// IDs are for one key. Its SipHash key differs from the digest's, since a caller chooses keys.
func (s *secret) pad(id *ID) uint64 {
	var nonce [8]byte
	binary.LittleEndian.PutUint64(nonce[:], uint64(id.Time)<<serialBits|uint64(id.Serial))
	return siphash.Hash(binary.LittleEndian.Uint64(s[:]), ^binary.LittleEndian.Uint64(s[8:]), nonce[:])
}

// causeLayout divides a stamped ID's Cause. From the top it has the limit's number, the bits
// that tell tenants and routes apart, and the digest of the key. A pad hides the last two.
type causeLayout struct{ hiddenBits, keyBits int }

// layoutFor takes a nil policy for version 0.
func layoutFor(version int64, p *policy.Policy) causeLayout {
	limitBits := unrecordedBits
	if version != 0 {
		limitBits = bits.Len(uint(len(p.Limits) + 1))
	}
	hidden := causeBits - limitBits
	return causeLayout{hiddenBits: hidden, keyBits: min(maxKeyBits, hidden-minGroupBits)}
}

func lowBits(n uint64, width int) uint64 { return n & (1<<width - 1) }

// stamp rewrites a denial's ID. keyDigest is the secret's digest of its key, and c.cause must be set.
func (i *Issuer) stamp(c *Call, plan *Plan, keyDigest uint64) {
	d := &c.Decision
	layout := layoutFor(d.PolicyVersion, c.policy)
	var cause uint64
	if d.Deciding != nil {
		cause = uint64(i.numberOf(c, plan)) << layout.hiddenBits
	}
	cause |= lowBits(c.cause, layout.hiddenBits)
	// A denial with no key leaves the digest's bits to its tenant and route.
	if d.Reason == UnknownCaller || d.Deciding != nil && len(d.Deciding.Key) > 0 {
		cause = cause>>layout.keyBits<<layout.keyBits | lowBits(keyDigest, layout.keyBits)
	}
	c.cause = c.cause>>causeBits<<causeBits | cause

	d.ID.Node = i.number
	d.ID.Serial = i.serial.Add(1) & (1<<serialBits - 1)
	d.ID.Stamp = newStamp(d)
	d.ID.Cause = cause ^ lowBits(i.secret.pad(&d.ID), layout.hiddenBits)
}

// numberOf counts the limits from 1, in the order of AllLimits. It returns 0 if there is no number left.
func (i *Issuer) numberOf(c *Call, plan *Plan) uint32 {
	limit := c.Decision.Deciding.Limit
	if number, ok := (*i.numbers.Load())[limit]; ok {
		return number
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	if number, ok := (*i.numbers.Load())[limit]; ok {
		return number
	}
	numbers := map[*policy.Limit]uint32{}
	// The call's version may have been replaced since it began.
	for _, v := range []Version{plan.Enforced, plan.Candidate, {c.policy, c.Decision.PolicyVersion}} {
		if v.Policy == nil {
			continue
		}
		for position, l := range v.AllLimits() {
			numbers[l] = uint32(position + 1)
			if v.Number == 0 {
				numbers[l] = i.unrecordedNumber(l.Name)
			}
		}
	}
	i.numbers.Store(&numbers)
	return numbers[limit]
}

// unrecordedNumber needs the lock.
func (i *Issuer) unrecordedNumber(name string) uint32 {
	if position := slices.Index(i.unrecorded, name); position >= 0 {
		return uint32(position + 1)
	}
	if len(i.unrecorded) == 1<<unrecordedBits-1 {
		return 0
	}
	i.unrecorded = append(i.unrecorded, name)
	return uint32(len(i.unrecorded))
}

// IDReader reads the stamped IDs that one run of a node gave under one version.
type IDReader struct {
	secret secret
	layout causeLayout
	limits []string
}

// Reader takes a version and its policy, which is not used for version 0.
func (identity Identity) Reader(version int64, p *policy.Policy) *IDReader {
	r := &IDReader{layout: layoutFor(version, p)}
	copy(r.secret[:], identity.Secret)
	if version == 0 {
		r.limits = identity.Unrecorded
		return r
	}
	for _, l := range p.AllLimits() {
		r.limits = append(r.limits, l.Name)
	}
	return r
}

// Limit names the one that decided, or is empty if none did. It reports false if there is no such limit.
func (r *IDReader) Limit(id ID) (name string, ok bool) {
	number := id.Cause >> r.layout.hiddenBits
	if number == 0 || number > uint64(len(r.limits)) {
		return "", number == 0
	}
	return r.limits[number-1], true
}

func (r *IDReader) cause(id ID) uint64 {
	return id.Cause ^ lowBits(r.secret.pad(&id), r.layout.hiddenBits)
}

// Alike reports whether two denials have the same cause, as far as their IDs tell.
func (r *IDReader) Alike(a, b ID) bool { return a.Stamp == b.Stamp && r.cause(a) == r.cause(b) }

// Confirms reports whether the denial was for that key: the counter's key, or for an unknown
// caller the value that the lookup goes by. About one wrong key in a million passes.
func (r *IDReader) Confirms(id ID, key []byte) bool {
	return lowBits(r.cause(id)^r.secret.digest(key), r.layout.keyBits) == 0
}
