package decision

import (
	"crypto/rand"
	"encoding/binary"
	"iter"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/dchest/siphash"

	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	// maxKeyBits is how many bits of a denial's ID hold the digest of the counter's key. The digest
	// is narrower if the policy has so many limits that fewer than minGroupBits would be left to
	// tell tenants and routes apart.
	maxKeyBits   = 20
	minGroupBits = 6
	// unrecordedBits is how many bits of a denial's ID hold the limit's number under policy version
	// 0, which is a policy file that the control plane has no record of.
	unrecordedBits = 12
)

// Identity is what a control plane needs in order to decode the denial IDs that one node process
// issued. Its JSON is a stored format.
type Identity struct {
	// Number is the random number that the process puts in ID.Node of each denial.
	Number uint32 `json:"number"`
	// Secret is the key for the digests in the IDs. Only the node and its control plane may have
	// it.
	Secret []byte `json:"secret"`
	// Unrecorded names the limits that the node has run under version 0, which is a policy file
	// that the control plane could not record. The list only grows.
	Unrecorded []string `json:"unrecorded_limits,omitempty"`
}

// Issuer stamps the IDs of a node's denials: it encodes the policy version, the reason, the limit
// and a digest of the key in each ID. The control plane can then explain a denial of which it has
// no record. An Issuer is safe for concurrent use.
type Issuer struct {
	number uint32
	secret secret
	// numbers maps each limit of the policies in use to the number that stands for it in IDs. The
	// map is replaced, and never modified.
	numbers atomic.Pointer[map[*policy.Limit]uint32]

	mu         sync.Mutex
	unrecorded []string

	// The padding puts serial on its own cache line, so that writing it does not slow down reads
	// of the fields above.
	_      [64]byte
	serial atomic.Uint32
}

// NewIssuer returns an Issuer with a random node number and a random secret.
func NewIssuer() *Issuer {
	var random [4 + len(secret{})]byte
	_, _ = rand.Read(random[:]) // it never fails
	i := &Issuer{number: binary.BigEndian.Uint32(random[:]) & (1<<nodeBits - 1), secret: secret(random[4:])}
	i.numbers.Store(&map[*policy.Limit]uint32{})
	return i
}

// Identity returns a copy of what the control plane needs in order to read this issuer's IDs.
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

// pad returns the mask that hides the key's digest in one ID, so that no one without the secret can
// tell whether two IDs are for the same key. The mask uses another SipHash key than the digest
// does, because callers choose the keys that are digested.
func (s *secret) pad(id *ID) uint64 {
	var nonce [8]byte
	binary.LittleEndian.PutUint64(nonce[:], uint64(id.Time)<<serialBits|uint64(id.Serial))
	return siphash.Hash(binary.LittleEndian.Uint64(s[:]), ^binary.LittleEndian.Uint64(s[8:]), nonce[:])
}

// causeLayout divides the Cause of a stamped ID. From the top, the Cause has the limit's number,
// the bits that tell tenants and routes apart, and keyBits of the key's digest. The last two parts
// together are hiddenBits wide, and are masked by secret.pad.
type causeLayout struct{ hiddenBits, keyBits int }

// layoutFor returns the layout of the IDs that a policy version gives. p may be nil for version 0.
func layoutFor(version int64, p *policy.Policy) causeLayout {
	limitBits := unrecordedBits
	if version != 0 {
		limitBits = bits.Len(uint(len(p.Limits) + 1))
	}
	hidden := causeBits - limitBits
	return causeLayout{hiddenBits: hidden, keyBits: min(maxKeyBits, hidden-minGroupBits)}
}

func lowBits(n uint64, width int) uint64 { return n & (1<<width - 1) }

// Digest returns the digest of a denial's key under the issuer's secret, for Stamp.
func (i *Issuer) Digest(key []byte) uint64 { return i.secret.digest(key) }

// Stamp encodes the version, the reason and the cause of a denial in its ID. p is the policy that
// denied, cause is a hash of what the denial has in common with others like it, and keyDigest comes
// from Digest. inUse yields the number and the policy of each version that the node runs now.
//
// Stamp returns cause with its low bits replaced by the bits that an IDReader finds in the ID.
func (i *Issuer) Stamp(
	d *Decision,
	p *policy.Policy,
	cause, keyDigest uint64,
	inUse iter.Seq2[int64, *policy.Policy],
) uint64 {
	layout := layoutFor(d.PolicyVersion, p)
	var stamped uint64
	if d.Deciding != nil {
		number, ok := (*i.numbers.Load())[d.Deciding.Limit]
		if !ok {
			number = i.renumber(d, p, inUse)
		}
		stamped = uint64(number) << layout.hiddenBits
	}
	stamped |= lowBits(cause, layout.hiddenBits)
	// A denial with no key uses the digest's bits to tell tenants and routes apart.
	if d.Reason == UnknownCaller || d.Deciding != nil && len(d.Deciding.Key) > 0 {
		stamped = stamped>>layout.keyBits<<layout.keyBits | lowBits(keyDigest, layout.keyBits)
	}

	d.ID.Node = i.number
	d.ID.Serial = i.serial.Add(1) & (1<<serialBits - 1)
	d.ID.Stamp = newStamp(d)
	d.ID.Cause = stamped ^ lowBits(i.secret.pad(&d.ID), layout.hiddenBits)
	return cause>>causeBits<<causeBits | stamped
}

// renumber numbers the limits of each version from 1, in the order of AllLimits. It returns the
// number of the denial's deciding limit, or 0 if no number is left for that limit.
func (i *Issuer) renumber(d *Decision, p *policy.Policy, inUse iter.Seq2[int64, *policy.Policy]) uint32 {
	limit := d.Deciding.Limit
	i.mu.Lock()
	defer i.mu.Unlock()
	if number, ok := (*i.numbers.Load())[limit]; ok {
		return number
	}
	numbers := map[*policy.Limit]uint32{}
	add := func(version int64, p *policy.Policy) {
		for position, l := range p.AllLimits() {
			numbers[l] = uint32(position + 1)
			if version == 0 {
				numbers[l] = i.unrecordedNumber(l.Name)
			}
		}
	}
	for version, p := range inUse {
		add(version, p)
	}
	// The version that denied may have been replaced since the call began.
	add(d.PolicyVersion, p)
	i.numbers.Store(&numbers)
	return numbers[limit]
}

// unrecordedNumber returns the number of a limit under version 0, and assigns a number to a new
// name. It returns 0 if no number is left. The caller must hold i.mu.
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

// IDReader decodes the denial IDs that one node process issued under one policy version. It is safe
// for concurrent use.
type IDReader struct {
	secret secret
	layout causeLayout
	limits []string
}

// Reader returns a reader for the IDs that were issued under a version, whose policy is p. It
// ignores p for version 0.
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

// Limit returns the name of the limit that denied, or an empty name if no limit did. It reports
// false if the ID has the number of a limit that the version lacks.
func (r *IDReader) Limit(id ID) (name string, ok bool) {
	number := id.Cause >> r.layout.hiddenBits
	if number == 0 || number > uint64(len(r.limits)) {
		return "", number == 0
	}
	return r.limits[number-1], true
}

// cause returns the ID's Cause with the secret mask of secret.pad removed.
func (r *IDReader) cause(id ID) uint64 {
	return id.Cause ^ lowBits(r.secret.pad(&id), r.layout.hiddenBits)
}

// Alike reports whether two denials have the same cause, as far as their IDs can tell.
func (r *IDReader) Alike(a, b ID) bool { return a.Stamp == b.Stamp && r.cause(a) == r.cause(b) }

// Confirms reports whether the denial was for the given key. The key is that of the counter or, for
// an unknown caller, the value that the lookup searched for. About one wrong key in a million is
// confirmed too.
func (r *IDReader) Confirms(id ID, key []byte) bool {
	return lowBits(r.cause(id)^r.secret.digest(key), r.layout.keyBits) == 0
}
