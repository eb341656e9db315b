package redis

import (
	"github.com/tinylib/msgp/msgp"

	"github.com/weirhq/weir/internal/algorithm"
	"github.com/weirhq/weir/internal/store"
)

// A script call has one argument, a row of MessagePack values, because Lua
// decodes that in a single C call:
//
//	now     0, unless a test sets the clock
//	slack   how long a key outlives its counters
//	rules   a map for each distinct rule, mode, floor and otherwise
//	groups  for each of KEYS, an array: a rule's number, then the fields
//	steps   one array of numbers. A step is its count of charges, or with a
//	        ticket -1-count, action, record, life, holder; then counter, rule
//	        and cost for each charge. A run of the same step, of one charge, is
//	        written once, with runMark plus its length for the count. Try and
//	        Undo have no record, and their receipts in place of life.

const runMark = 1 << 24

// terms is all of a charge that many charges share.
type terms struct {
	rule      *algorithm.Rule
	floor     int64
	mode      store.Mode
	otherwise bool
}

type group struct {
	at     location
	rule   int
	fields []field
	first  int // number of its first counter
}

type counterName struct {
	group int32
	field field
}

type counterRef struct{ group, position, rule int32 }

// encoder turns batches into script calls. It is reused, so as not to allocate.
type encoder struct {
	namespace string

	rules        []terms
	ruleNumbers  map[terms]int
	groups       []group
	groupNumbers map[location]int32
	positions    map[counterName]int32
	refs         []counterRef

	keys         []string
	name, packed []byte
	ticketRule   algorithm.Rule
}

func newEncoder(namespace string) *encoder {
	return &encoder{
		namespace:    namespace,
		ruleNumbers:  map[terms]int{},
		groupNumbers: map[location]int32{},
		positions:    map[counterName]int32{},
		ticketRule:   algorithm.Rule{Kind: ticketKind},
	}
}

// encode returns KEYS and the argument, which are valid until the next call.
// about is the node's idea of the store's time.
func (e *encoder) encode(b *batch, now, about, slack int64) (keys []string, argument []byte) {
	numbers := e.collect(b)
	out := msgp.AppendInt64(msgp.AppendInt64(e.packed[:0], now), slack)
	out = msgp.AppendArrayHeader(out, uint32(len(e.rules)))
	for _, t := range e.rules {
		out = appendTerms(out, t, about)
	}
	out = e.appendGroups(out)
	e.packed = e.appendSteps(msgp.AppendArrayHeader(out, uint32(numbers)), b)
	return e.keys, e.packed
}

// collect finds the distinct rules, keys and counters, and counts the steps' numbers.
func (e *encoder) collect(b *batch) (numbers int) {
	e.rules, e.groups, e.refs = e.rules[:0], e.groups[:0], e.refs[:0]
	clear(e.ruleNumbers)
	clear(e.groupNumbers)
	clear(e.positions)
	for i := 0; i < len(b.steps); i += b.steps[i].run {
		step := &b.steps[i]
		step.run = b.runAt(i)
		numbers += 1 + 3*(step.end-step.start)
		if step.ticket.Action != store.NoTicket {
			numbers += 4
		}
		if hasRecord(step.ticket.Action) {
			// The record lives with the first counter, for one Cluster slot.
			at := location{table: ticketTable, kind: ticketKind, shard: step.ticket.ID[0] % shardCount}
			if step.end > step.start {
				at.shard = b.charges[step.start].shard
			}
			e.refer(at, field{fieldSize, step.ticket.ID}, e.ruleNumber(terms{rule: &e.ticketRule}))
		}
		for j := step.start; j < step.end; j++ {
			c := &b.charges[j]
			rule := e.ruleNumber(terms{c.Rule, c.Floor, c.Mode, c.Otherwise})
			e.refer(locate(&c.Charge, c.shard, c.field), c.field, rule)
		}
	}
	return numbers
}

func hasRecord(action store.TicketAction) bool { return action != store.NoTicket && action < store.Try }

func (e *encoder) ruleNumber(t terms) int {
	// Most batches have a few rules, which a scan finds sooner than a map.
	const scanned = 8
	for i, known := range e.rules[:min(len(e.rules), scanned)] {
		if known == t {
			return i + 1
		}
	}
	number, ok := e.ruleNumbers[t]
	if !ok {
		e.rules = append(e.rules, t)
		number = len(e.rules)
		e.ruleNumbers[t] = number
	}
	return number
}

func (e *encoder) refer(at location, f field, rule int) {
	number, ok := e.groupNumbers[at]
	if !ok {
		number = int32(len(e.groups))
		e.groupNumbers[at] = number
		var fields []field
		if len(e.groups) < cap(e.groups) {
			fields = e.groups[:number+1][number].fields[:0]
		}
		e.groups = append(e.groups, group{at: at, rule: rule, fields: fields})
	}
	g := &e.groups[number]
	position, ok := e.positions[counterName{number, f}]
	if !ok {
		position = int32(len(g.fields))
		e.positions[counterName{number, f}] = position
		g.fields = append(g.fields, f)
	}
	e.refs = append(e.refs, counterRef{number, position, int32(rule)})
}

func (e *encoder) appendGroups(out []byte) []byte {
	e.keys = e.keys[:0]
	out = msgp.AppendArrayHeader(out, uint32(len(e.groups)))
	next := 1
	for i := range e.groups {
		g := &e.groups[i]
		g.first, next = next, next+len(g.fields)
		e.name = g.at.appendName(e.name[:0], e.namespace)
		e.keys = append(e.keys, string(e.name))
		out = msgp.AppendInt(msgp.AppendArrayHeader(out, uint32(1+len(g.fields))), g.rule)
		for j := range g.fields {
			out = msgp.AppendStringFromBytes(out, g.fields[j].bytes[:g.fields[j].size])
		}
	}
	return out
}

func (e *encoder) appendSteps(out []byte, b *batch) []byte {
	refs := e.refs
	appendCounter := func(out []byte) []byte {
		ref := refs[0]
		refs = refs[1:]
		return msgp.AppendInt(out, e.groups[ref.group].first+int(ref.position))
	}
	for i := 0; i < len(b.steps); i += b.steps[i].run {
		step := &b.steps[i]
		if t := &step.ticket; step.run > 1 {
			out = msgp.AppendInt(out, runMark+step.run)
		} else if t.Action == store.NoTicket {
			out = msgp.AppendInt(out, step.end-step.start)
		} else {
			out = msgp.AppendInt(msgp.AppendInt(out, -1-(step.end-step.start)), int(t.Action))
			if hasRecord(t.Action) {
				out = msgp.AppendInt64(appendCounter(out), t.Life)
			} else {
				out = msgp.AppendString(msgp.AppendInt(out, 0), step.receipts)
			}
			out = msgp.AppendInt64(out, t.ID.Holder())
		}
		for j := step.start; j < step.end; j++ {
			rule := refs[0].rule
			out = msgp.AppendInt64(msgp.AppendInt32(appendCounter(out), rule), b.charges[j].Cost)
		}
	}
	return out
}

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
	out = msgp.AppendMapHeader(out, uint32(len(numbers)+4))
	out = msgp.AppendString(msgp.AppendString(out, "text"), r.Text)
	for _, n := range numbers {
		out = msgp.AppendInt64(msgp.AppendString(out, n.name), n.value)
	}
	out = msgp.AppendBool(msgp.AppendString(out, "closed"), r.Closed)
	out = msgp.AppendBool(msgp.AppendString(out, "otherwise"), t.otherwise)
	out = msgp.AppendString(out, "edges")
	if r.Calendar == algorithm.Epoch {
		return msgp.AppendBool(out, false)
	}
	// An instant an hour back, and the ends of the two windows from there on.
	from := about - 3600e6
	end := r.WindowEnd(from)
	out = msgp.AppendInt64(msgp.AppendArrayHeader(out, 3), from)
	return msgp.AppendInt64(msgp.AppendInt64(out, end), r.WindowEnd(end))
}
