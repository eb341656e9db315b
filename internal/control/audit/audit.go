// Package audit is the control plane's append-only log of who did what. Each entry's hash covers
// the entry before it, so an altered or missing entry can be detected.
//
// audit.go has the entries and their chain of hashes, log.go stores and lists them, and throttle.go
// bounds the entries for refused calls.
package audit

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"time"
)

// Entry records one action or event.
type Entry struct {
	// Seq counts from 1, with no gaps.
	Seq  int64     `json:"seq"`
	Time time.Time `json:"time"`
	// Actor is the name of a token, or of a built-in actor such as "(weir)".
	Actor   string `json:"actor"`
	Action  string `json:"action"`
	Subject string `json:"subject"`
	// Node is empty unless a node reported the entry.
	Node    string          `json:"node"`
	Details json.RawMessage `json:"details"`
	// Hash covers the other fields, and the hash of the previous entry.
	Hash string `json:"hash"`
}

// Head identifies the last entry of a chain. The zero Head stands for an empty chain. A Head is not
// safe for concurrent use.
type Head struct {
	Seq  int64  `json:"seq"`
	Hash string `json:"hash"`
}

// Sum returns the hash that the entry has if it follows an entry with the hash previous. Hashes are
// stored, so this calculation must never change.
func (e *Entry) Sum(previous string) string {
	// Hash the details in a canonical form, since tools that handle an export may change the
	// spacing, the escapes and the order of keys.
	var value any
	details := []byte(e.Details)
	decoder := json.NewDecoder(bytes.NewReader(e.Details))
	decoder.UseNumber()
	if json.Valid(details) && decoder.Decode(&value) == nil {
		details, _ = json.Marshal(value) // The value was decoded from JSON.
	}
	hash := sha256.New()
	seq := strconv.FormatInt(e.Seq, 10)
	micros := strconv.FormatInt(e.Time.UnixMicro(), 10)
	for _, field := range []string{previous, seq, micros, e.Actor, e.Action, e.Subject, e.Node, string(details)} {
		fmt.Fprintf(hash, "%d:%s", len(field), field)
	}
	return hex.EncodeToString(hash.Sum(nil))
}

// Append gives e the next number and its hash, and advances h to e.
func (h *Head) Append(e *Entry) {
	e.Seq = h.Seq + 1
	e.Hash = e.Sum(h.Hash)
	*h = Head{e.Seq, e.Hash}
}

// ErrGap says that entries are missing, or out of order.
var ErrGap = errors.New("the audit log has a gap")

// Verify advances h to e if e is the next entry of the chain, and unaltered. Otherwise it returns
// an error, which wraps ErrGap if e has the wrong number.
func (h *Head) Verify(e Entry) error {
	if e.Seq != h.Seq+1 {
		return fmt.Errorf("%w: entry %d is missing, and entry %d is in its place", ErrGap, h.Seq+1, e.Seq)
	}
	if e.Hash != e.Sum(h.Hash) {
		return fmt.Errorf("the audit log is broken: entry %d was altered, or those before it were replaced", e.Seq)
	}
	*h = Head{e.Seq, e.Hash}
	return nil
}

// VerifyEnd returns an error unless h has reached end, the head that the control plane stores apart
// from the entries. That detects missing entries at the end of the log.
func (h *Head) VerifyEnd(end Head) error {
	if *h != end {
		const format = "the audit log is broken: its entries end at %d, and do not lead to its head, entry %d"
		return fmt.Errorf(format, h.Seq, end.Seq)
	}
	return nil
}
