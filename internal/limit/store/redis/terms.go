package redis

import (
	"github.com/tinylib/msgp/msgp"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// terms holds the parts of a charge that many charges have in common. The script calls it a rule.
type terms struct {
	rule      *algorithm.Rule
	floor     int64
	mode      store.Mode
	otherwise bool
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
