// Package audit is the entries of the audit log, and the chain of hashes that joins them.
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

// Entry is one thing that happened.
type Entry struct {
	// Seq counts from 1, with no gaps.
	Seq  int64     `json:"seq"`
	Time time.Time `json:"time"`
	// Actor is a token's name.
	Actor   string `json:"actor"`
	Action  string `json:"action"`
	Subject string `json:"subject"`
	// Node is empty unless a node reported the entry.
	Node    string          `json:"node"`
	Details json.RawMessage `json:"details"`
	// Hash covers the rest, and the hash of the entry before.
	Hash string `json:"hash"`
}

// Head is the end of a chain. The zero Head is that of an empty one.
type Head struct {
	Seq  int64  `json:"seq"`
	Hash string `json:"hash"`
}

// Sum is the hash that the entry has after that one. It is stored data.
func (e *Entry) Sum(previous string) string {
	// Tools that pass JSON on change its spacing, its escapes and the order of its keys.
	var value any
	details := []byte(e.Details)
	decoder := json.NewDecoder(bytes.NewReader(e.Details))
	decoder.UseNumber()
	if json.Valid(details) && decoder.Decode(&value) == nil {
		details, _ = json.Marshal(value) // it came from JSON
	}
	hash := sha256.New()
	for _, field := range []string{previous, strconv.FormatInt(e.Seq, 10), strconv.FormatInt(e.Time.UnixMicro(), 10), e.Actor, e.Action, e.Subject, e.Node, string(details)} {
		fmt.Fprintf(hash, "%d:%s", len(field), field)
	}
	return hex.EncodeToString(hash.Sum(nil))
}

// Append numbers and hashes an entry as the next.
func (h *Head) Append(e *Entry) {
	e.Seq = h.Seq + 1
	e.Hash = e.Sum(h.Hash)
	*h = Head{e.Seq, e.Hash}
}

// ErrGap says that entries are missing, or out of order.
var ErrGap = errors.New("the audit log has a gap")

// Verify moves on to an entry, if that is the next in the chain.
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

// VerifyEnd fails unless the chain has come to the head that the control plane keeps apart.
func (h *Head) VerifyEnd(end Head) error {
	if *h != end {
		return fmt.Errorf(
			"the audit log is broken: its entries end at %d, and do not lead to its head, entry %d",
			h.Seq,
			end.Seq,
		)
	}
	return nil
}
