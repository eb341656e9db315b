package engine

import (
	"hash/maphash"
	"math/rand/v2"
	"unsafe"

	"github.com/weirhq/weir/internal/limit/decision"
)

// idSource holds the values that this process puts into the IDs of its decisions.
type idSource struct {
	// node is the random number that identifies this process in an ID that issuer has not stamped.
	node uint32
	// seed keys the hash of a denial's cause.
	seed maphash.Seed
	// issuer encodes the cause of a denial in its ID. It is nil unless the node reports to a
	// control plane.
	issuer *decision.Issuer
	// usesLabels is true if the hash of a denial's cause includes the request's labels, such as its
	// tenant and route. Only an observer needs them.
	usesLabels bool
}

// newIDSource returns a source for an engine with the given observer, which may be nil.
func newIDSource(observer Observer) idSource {
	s := idSource{node: rand.Uint32() & decision.IDMask, seed: maphash.MakeSeed()}
	if observer != nil {
		s.issuer = observer.Issuer()
		s.usesLabels = true
	}
	return s
}

// nameDenial sets the call's cause, and completes the ID of its denial. An end user sees the ID, so
// everything that comes from the request goes through a keyed hash.
func (s *idSource) nameDenial(c *Call, plan *Plan) {
	d := &c.Decision
	var key []byte
	if d.Deciding != nil {
		key = d.Deciding.Key
	} else if d.Reason == decision.UnknownCaller {
		caller := c.policy.Value(&c.evaluation, c.policy.Lookup.By())
		key = unsafe.Slice(unsafe.StringData(caller), len(caller))
	}
	if s.issuer == nil || !d.ID.CanBeStamped() {
		c.cause = s.causeOf(c, maphash.Bytes(s.seed, key))
		d.ID.Cause = c.cause & decision.IDMask
		return
	}
	keyDigest := s.issuer.Digest(key)
	c.cause = s.issuer.Stamp(d, c.policy, s.causeOf(c, keyDigest), keyDigest, plan.versions)
}

// causeOf hashes everything that two denials must share in order to have one explanation.
func (s *idSource) causeOf(c *Call, keyDigest uint64) uint64 {
	d := &c.Decision
	cause := struct {
		decision.Labels
		reason                      decision.Reason
		degraded                    bool
		table, guarantee, keyDigest uint64
	}{reason: d.Reason, degraded: d.Degraded, keyDigest: keyDigest}
	cause.Version = d.PolicyVersion
	if s.usesLabels {
		cause.Labels = c.Labels()
	}
	if l := d.Deciding; l != nil {
		cause.table = l.Limit.Table.ID
		if l.Own != nil {
			cause.guarantee = l.Own.Table.ID
		}
	}
	return maphash.Comparable(s.seed, cause)
}

// Cause returns a number that is the same for all of a node's denials with one version, limit, key,
// reason, tenant and route. It has no meaning for a call that was admitted.
func (c *Call) Cause() uint64 { return c.cause }

// CauseInID returns the part of Cause that a control plane can read from the denial's ID.
func (c *Call) CauseInID() uint64 {
	if c.Decision.ID.Stamp.IsPresent {
		return decision.StampedCause(c.cause)
	}
	return c.Decision.ID.Cause
}
