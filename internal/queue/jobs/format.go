package jobs

import (
	"bytes"
	"crypto/cipher"
	"crypto/sha256"
	"encoding/base32"
	"encoding/binary"
	"errors"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/queue/broker"
)

// This file defines what a queue stores in its broker.

// format is the version number that starts each stored value. Any change to an encoding needs a new
// version, except for an optional field at the end of a value, which older readers ignore.
const format = 1

// These are the prefixes of the keys in the broker's Results table.
const (
	finalKey    = "f" // plus a job's token: the job's final result
	runningKey  = "r" // plus a job's token: the attempt in progress
	reservedKey = "p" // plus an idempotency key's digest: a process is storing the key's job
)

// These are the keys, and prefixes of keys, in the broker's Keys table, whose entries outlast any
// job.
const (
	claimKey  = "c"      // plus an idempotency key's digest: the job that owns the key
	failedKey = "a"      // plus a job's token: the last failed attempt
	movedKey  = "m"      // plus a job's token: the job's position after a redrive or a move
	holdKey   = "hold"   // the time until which all workers wait
	servedKey = "served" // the last process to announce that it serves the queue
)

// These are the keys in the broker's Marks table, which holds the state of the queue itself.
const (
	secretKey = "secret" // the key that encrypts job ids
	pauseKey  = "pause"  // the Pause, if there is one
	labelKey  = "label"  // Settings.Label
	scopeKey  = "scope"  // Settings.Scope, and the scope before it
)

var (
	errFormat  = errors.New("the broker has a value that this release cannot read")
	idEncoding = base32.NewEncoding("abcdefghijklmnopqrstuvwxyz234567").WithPadding(base32.NoPadding)
)

// token is a job's random identity, which stays the same through every redrive and move. The type
// also holds digests.
type token [16]byte

func (t token) String() string { return idEncoding.EncodeToString(t[:]) }

// digestOf hashes the parts with their lengths, so that different lists give different digests.
func digestOf(parts ...[]byte) (t token) {
	h := sha256.New()
	for _, part := range parts {
		h.Write(binenc.Ints(nil, int64(len(part))))
		h.Write(part)
	}
	return token(h.Sum(nil))
}

// ref is a job's token and its position in the FIFO queue. A job's id encodes a ref, so a job can
// be found with no index, and a backlog takes no memory.
type ref struct {
	token token
	at    broker.Position
}

// seal returns the job's id. It encrypts the position, which would reveal how many jobs there have
// been, and authenticates the id, so that a wrong one is detected without asking the broker.
func (r ref) seal(secret cipher.AEAD) string {
	position := binary.BigEndian.AppendUint64(nil, uint64(r.at.Partition)<<52|uint64(r.at.Offset))
	return idEncoding.EncodeToString(secret.Seal(bytes.Clone(r.token[:]), r.token[:], position, nil))
}

// unseal decodes an id that seal returned. ok is false for any other text.
func unseal(secret cipher.AEAD, id string) (r ref, ok bool) {
	if len(id) != 64 || strings.ContainsAny(id, "\r\n") {
		return r, false
	}
	sealed, err := idEncoding.DecodeString(id)
	if err != nil {
		return r, false
	}
	r.token = token(sealed)
	position, err := secret.Open(nil, r.token[:], sealed[len(r.token):], nil)
	if err != nil {
		return r, false
	}
	n := binary.BigEndian.Uint64(position)
	r.at = broker.Position{Partition: int32(n >> 52), Offset: int64(n & (1<<52 - 1))}
	return r, true
}

func (r ref) appendTo(b []byte) []byte {
	return binenc.Text(binenc.Ints(b, int64(r.at.Partition), r.at.Offset), r.token[:])
}

// reader decodes the fields of a stored value.
type reader struct{ *binenc.Reader }

// decode checks a stored value's version, and calls read to decode the rest. It returns errFormat
// for another version or a damaged value.
func decode(value []byte, read func(reader)) error {
	r := reader{binenc.NewReader(value)}
	if r.Int() != format {
		return errFormat
	}
	read(r)
	if r.Failed() {
		return errFormat
	}
	return nil
}

func (r reader) token() (t token) {
	copy(t[:], r.Text())
	return t
}

func (r reader) ref() ref {
	at := broker.Position{Partition: int32(r.Int()), Offset: r.Int()}
	return ref{r.token(), at}
}

func (r reader) time() time.Time { return time.UnixMilli(r.Int()).UTC() }

// record is a job as it is stored in the FIFO queue.
type record struct {
	// ref holds the job's token and the position at which it was first appended. The first copy of
	// a job cannot store its position, which then comes from the delivery.
	ref
	// round counts how often the job has been appended again, by a redrive or a move to the tail.
	round              int64
	accepted, deadline time.Time
	// key and content are the digests of the idempotency key and of its content. They are zero for
	// a job without a key.
	key, content token
	body         []byte
	// caller is zero if the caller is unknown. It is optional in the encoding.
	caller callerTag
	// moved is when the job was last moved to the tail. It is optional in the encoding, and only a
	// job with a caller has it.
	moved time.Time
}

// callerTag groups the jobs of one caller, and is zero if the caller is unknown. It has only 16
// bits, so that it cannot confirm a guess at the credential that it was made from.
type callerTag int64

func tagOf(caller string) callerTag {
	if caller == "" {
		return 0
	}
	digest := digestOf([]byte(caller))
	return 1 + callerTag(binary.BigEndian.Uint16(digest[:]))
}

func (j *record) isKeyed() bool { return j.key != token{} }

func (j *record) encode() []byte {
	b := make([]byte, 0, 96+len(j.body))
	b = binenc.Ints(b, format, j.round, j.accepted.UnixMilli(), j.deadline.UnixMilli())
	b = j.appendTo(b)
	size := 0
	if j.isKeyed() {
		size = len(j.key)
	}
	b = binenc.Text(b, j.key[:size])
	b = binenc.Text(b, j.content[:size])
	b = binenc.Text(b, j.body)
	if j.caller != 0 {
		b = binenc.Ints(b, int64(j.caller))
		if !j.moved.IsZero() {
			b = binenc.Ints(b, j.moved.UnixMilli())
		}
	}
	return b
}

func decodeRecord(value []byte) (j record, err error) {
	err = decode(value, func(r reader) {
		j.round = r.Int()
		j.accepted = r.time()
		j.deadline = r.time()
		j.ref = r.ref()
		j.key = r.token()
		j.content = r.token()
		j.body = r.Text()
		if r.More() {
			j.caller = callerTag(r.Int())
		}
		if r.More() {
			j.moved = r.time()
		}
	})
	return j, err
}

// claim records which job owns an idempotency key.
type claim struct {
	ref
	content  token
	accepted time.Time
	// keep is the value of Settings.Keep when the claim was made.
	keep time.Duration
	// isExact is false in a claim from an earlier release, which may have identified the caller
	// less precisely (see IdempotencyKey.BroaderCaller). It is optional in the encoding.
	isExact bool
}

func (c claim) encode() []byte {
	b := binenc.Ints(nil, format, c.accepted.UnixMilli())
	b = c.appendTo(b)
	b = binenc.Text(b, c.content[:])
	b = binenc.Ints(b, c.keep.Milliseconds())
	if c.isExact {
		b = binenc.Ints(b, 1)
	}
	return b
}

func decodeClaim(value []byte) (c claim, err error) {
	err = decode(value, func(r reader) {
		c.accepted = r.time()
		c.ref = r.ref()
		c.content = r.token()
		c.keep = time.Duration(r.Int()) * time.Millisecond
		c.isExact = r.More() && r.Int() == 1
	})
	return c, err
}

// note is a value in one of the broker's tables. Most notes describe a job's state. Those about the
// queue itself, such as its label, reuse the same fields. An empty state means that nothing is
// stored under the key.
type note struct {
	state           State
	round, attempts int64
	// time depends on the state: when the job ended, when its next attempt is due, or when the
	// running attempt times out.
	time          time.Time
	reason, fault string
	// at is the job's new position after a redrive or a move.
	at broker.Position
	// data is the handler's answer, or in the dead-letter list the job's encoded record.
	data []byte
}

func (n note) encode() []byte {
	b := make([]byte, 0, 64+len(n.data))
	b = binenc.Ints(b, format, n.round, n.attempts, n.time.UnixMilli(), int64(n.at.Partition), n.at.Offset)
	b = binenc.Text(b, string(n.state))
	b = binenc.Text(b, n.reason)
	b = binenc.Text(b, n.fault)
	return binenc.Text(b, n.data)
}

// decodeNote decodes a value from one of the broker's tables. For a nil value it returns the zero
// note.
func decodeNote(value []byte) (n note, err error) {
	if value == nil {
		return n, nil
	}
	err = decode(value, func(r reader) {
		n.round = r.Int()
		n.attempts = r.Int()
		n.time = r.time()
		n.at = broker.Position{Partition: int32(r.Int()), Offset: r.Int()}
		n.state = State(r.Text())
		n.reason = string(r.Text())
		n.fault = string(r.Text())
		n.data = r.Text()
	})
	return n, err
}

// Pause records who paused a queue, why and when.
type Pause struct {
	By     string    `json:"by"`
	Reason string    `json:"reason"`
	Since  time.Time `json:"since"`
}

// encode returns the stored form of p. A nil p encodes a queue that is not paused.
func (p *Pause) encode() []byte {
	if p == nil {
		return binenc.Ints(nil, format)
	}
	b := binenc.Ints(nil, format, p.Since.UnixMilli())
	b = binenc.Text(b, p.By)
	return binenc.Text(b, p.Reason)
}

// decodePause decodes a stored Pause, and returns nil for a queue that is not paused.
func decodePause(value []byte) (p *Pause, err error) {
	if value == nil {
		return nil, nil
	}
	err = decode(value, func(r reader) {
		if r.More() {
			p = &Pause{Since: r.time(), By: string(r.Text()), Reason: string(r.Text())}
		}
	})
	return p, err
}
