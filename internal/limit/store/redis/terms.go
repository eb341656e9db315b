package redis

import (
	"github.com/tinylib/msgp/msgp"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// termsSize is the number of values that plain.lua gets for each rule.
const termsSize = 5

// These say how plain.lua applies a rule's charges, or that it must leave them to steps.lua.
const (
	notPlain = iota
	plainBucket
	plainWindow
	plainForcedWindow
)

// clockMargin is how far the clock of Redis may be behind the node's estimate, in microseconds, for a
// charge on a calendar window to be plain.
const clockMargin = 1e6

// terms holds the parts of a charge that many charges have in common. The script calls it a rule.
type terms struct {
	rule      *algorithm.Rule
	floor     int64
	mode      store.Mode
	otherwise bool
}

// plainKind returns how plain.lua applies the charges that have these terms.
func (t terms) plainKind() int64 {
	r := t.rule
	switch {
	case r.Closed || t.floor != 0 || t.otherwise:
		return notPlain
	case r.Kind == algorithm.TokenBucket && t.mode == store.Enforce && r.Spare == 0 && r.Limit <= r.Ceiling:
		return plainBucket
	case r.Kind == algorithm.FixedWindow && t.mode == store.Enforce:
		return plainWindow
	case r.Kind == algorithm.FixedWindow && t.mode == store.Force:
		return plainForcedWindow
	}
	return notPlain
}

// appendPlain appends the numbers that plain.lua describes. about is the node's estimate of the time
// in Redis.
func (t terms) appendPlain(out []byte, about int64) []byte {
	r := t.rule
	numbers := [termsSize]int64{t.plainKind()}
	switch {
	case numbers[0] == notPlain:
	case numbers[0] == plainBucket:
		numbers = [termsSize]int64{plainBucket, r.Limit, r.Num, r.Den}
	case r.Calendar == algorithm.Epoch && r.End == 0:
		numbers = [termsSize]int64{numbers[0], r.Limit, r.Period}
	default:
		from := about - clockMargin
		numbers = [termsSize]int64{numbers[0], r.Limit, 0, r.WindowEnd(from), from}
	}
	for _, n := range numbers {
		out = msgp.AppendInt64(out, n)
	}
	return out
}

// appendRules appends an array with a map for each rule.
func appendRules(out []byte, rules []terms, about int64) []byte {
	out = msgp.AppendArrayHeader(out, uint32(len(rules)))
	for _, t := range rules {
		out = appendTerms(out, t, about)
	}
	return out
}

// appendTerms appends one rule as a map. about is the node's estimate of the time in Redis.
func appendTerms(out []byte, t terms, about int64) []byte {
	r := t.rule
	numbers := [...]struct {
		name  string
		value int64
	}{
		{"kind", int64(r.Kind)}, {"mode", int64(t.mode)}, {"floor", t.floor},
		{"limit", r.Limit}, {"spare", r.Spare}, {"period", r.Period},
		{"num", r.Num}, {"den", r.Den}, {"ceiling", r.Ceiling},
	}
	const otherKeys = 4 // text, closed, otherwise and edges
	out = msgp.AppendMapHeader(out, uint32(len(numbers)+otherKeys))
	out = msgp.AppendString(msgp.AppendString(out, "text"), r.Text)
	for _, n := range numbers {
		out = msgp.AppendInt64(msgp.AppendString(out, n.name), n.value)
	}
	out = msgp.AppendBool(msgp.AppendString(out, "closed"), r.Closed)
	out = msgp.AppendBool(msgp.AppendString(out, "otherwise"), t.otherwise)
	out = msgp.AppendString(out, "edges")
	if r.Calendar == algorithm.Epoch && r.End == 0 {
		return msgp.AppendBool(out, false)
	}
	// The script gets the boundaries of the calendar windows around now: an instant an hour ago,
	// and the ends of the next two windows from that instant.
	from := about - 3600e6
	end := r.WindowEnd(from)
	out = msgp.AppendInt64(msgp.AppendArrayHeader(out, 3), from)
	return msgp.AppendInt64(msgp.AppendInt64(out, end), r.WindowEnd(end))
}
