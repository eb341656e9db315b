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

// Keys in the Results table. Each is a prefix.
const (
	finalKey    = "f" // plus a job's token: the job's final result
	runningKey  = "r" // plus a job's token: the attempt in progress
	reservedKey = "p" // plus an idempotency key's digest: a process is storing the key's job
)

// Keys in the Keys table, whose entries outlast any job.
const (
	claimKey  = "c"      // plus an idempotency key's digest: the job that owns the key
	failedKey = "a"      // plus a job's token: the last failed attempt
	movedKey  = "m"      // plus a job's token: the job's position after a redrive or a move
	holdKey   = "hold"   // the time until which all workers wait
	servedKey = "served" // the last process to announce that it serves the queue
)

// Keys in the Marks table.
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

// token is random, and stays a job's through every redrive.
type token [16]byte

func (t token) String() string { return idEncoding.EncodeToString(t[:]) }

func digestOf(parts ...[]byte) (t token) {
	h := sha256.New()
	for _, part := range parts {
		h.Write(binenc.Ints(nil, int64(len(part))))
		h.Write(part)
	}
	return token(h.Sum(nil))
}

// ref finds a job with no index, so that a backlog takes no memory.
type ref struct {
	token token
	at    broker.Position
}

// seal hides the position, which would tell how many jobs there have been, and makes a wrong id plain without asking the broker.
func (r ref) seal(secret cipher.AEAD) string {
	position := binary.BigEndian.AppendUint64(nil, uint64(r.at.Partition)<<52|uint64(r.at.Offset))
	return idEncoding.EncodeToString(secret.Seal(bytes.Clone(r.token[:]), r.token[:], position, nil))
}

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

type reader struct{ *binenc.Reader }

// decode runs read on a value of this format.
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

// record is a job in the line.
type record struct {
	// ref is where it was first put. That is not stored in round 0.
	ref
	// round counts its redrives and its moves.
	round              int64
	accepted, deadline time.Time
	// key and content are digests, and zero without an idempotency key.
	key, content token
	body         []byte
	// caller is optional.
	caller callerTag
	// moved is when it was last moved to the tail. It is optional, and only a job with a caller has it.
	moved time.Time
}

// callerTag groups the jobs of one caller, and is zero if that is not known. It has only 16 bits,
// so that it cannot confirm a guess at the credential that it was made from.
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

// claim gives an idempotency key to a job.
type claim struct {
	ref
	content  token
	accepted time.Time
	// keep is how long results were kept when it was made.
	keep time.Duration
	// isExact is optional. It is false in a claim that may have been made under Once.BroaderCaller.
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

// note is what is known of a job, or of a queue. Its state is empty if there is none.
type note struct {
	state           State
	round, attempts int64
	// time is when the job ended, when its next attempt is due, or when the one that runs is given up.
	time          time.Time
	reason, fault string
	// at is where a redrive or a move has put it.
	at broker.Position
	// data is an answer, or in the list of the dead the job's record.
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

// Pause says who paused a queue.
type Pause struct {
	By     string    `json:"by"`
	Reason string    `json:"reason"`
	Since  time.Time `json:"since"`
}

func (p *Pause) encode() []byte {
	if p == nil {
		return binenc.Ints(nil, format)
	}
	b := binenc.Ints(nil, format, p.Since.UnixMilli())
	b = binenc.Text(b, p.By)
	return binenc.Text(b, p.Reason)
}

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
