package redis

import (
	"github.com/tinylib/msgp/msgp"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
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
//	guard   only in a batch with budgets, whose last key is then the lane's marker:
//	        the node, its epoch and its last stamp; an array with the group, the
//	        first counter and whether it must exist, for each hash of budgets; and
//	        an array with the record, the counter and the rule of each sliding log.

const (
	// runMark is added to the length of a run, to tell it from a count of charges.
	runMark = 1 << 24
	// chargeSize is the number of values that a charge takes in the steps.
	chargeSize = 3
	// ticketSize is the number of values that a ticket adds to its step.
	ticketSize = 4
	// guardSize is the number of values in a guard.
	guardSize = 5
	// guardItemSize is the number of values for each hash and for each log in a guard's lists.
	guardItemSize = 3
)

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
	// isBudget marks a hash of budgets' counters, or of their logs' records.
	isBudget bool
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
	// logs has the record and then the counter of each sliding log that is a budget.
	logs       [][2]counterRef
	hasBudgets bool
	// epoch is the one that the last guard named.
	epoch int64

	keys         []string
	name, packed []byte
	ticketRule   algorithm.Rule
	recordRule   algorithm.Rule
}

func newEncoder(namespace string) *encoder {
	return &encoder{
		namespace:    namespace,
		ruleNumbers:  map[terms]int{},
		groupNumbers: map[location]int32{},
		positions:    map[counterName]int32{},
		ticketRule:   algorithm.Rule{Kind: algorithm.TicketRecord},
		recordRule:   logRecordRule(),
	}
}

// logRecordRule makes the script read a log's record, which has the form of a fixed window.
func logRecordRule() algorithm.Rule { return algorithm.Rule{Kind: algorithm.FixedWindow} }

// encode returns KEYS and the argument, which are valid until the next call.
// about is the node's idea of the store's time.
func (e *encoder) encode(b *batch, k *keeper, now, about, slack int64) (keys []string, argument []byte) {
	numbers := e.collect(b)
	out := msgp.AppendInt64(msgp.AppendInt64(e.packed[:0], now), slack)
	out = msgp.AppendArrayHeader(out, uint32(len(e.rules)))
	for _, t := range e.rules {
		out = appendTerms(out, t, about)
	}
	out = e.appendGroups(out)
	e.packed = e.appendSteps(msgp.AppendArrayHeader(out, uint32(numbers)), b)
	if e.hasBudgets {
		e.packed = e.appendGuard(e.packed, k, about)
	}
	return e.keys, e.packed
}

func (e *encoder) number(ref counterRef) int { return e.groups[ref.group].first + int(ref.position) }

func (e *encoder) appendGuard(out []byte, k *keeper, about int64) []byte {
	e.keys = append(e.keys, k.marker)
	at := k.position()
	e.epoch = at.epoch
	out = msgp.AppendString(msgp.AppendArrayHeader(out, guardSize), k.budgets.node)
	out = msgp.AppendInt64(msgp.AppendInt64(out, at.epoch), at.seen)

	hashes := 0
	for i := range e.groups {
		if e.groups[i].isBudget {
			hashes++
		}
	}
	out = msgp.AppendArrayHeader(out, uint32(guardItemSize*hashes))
	for i := range e.groups {
		if g := &e.groups[i]; g.isBudget {
			out = msgp.AppendInt(msgp.AppendInt(out, i+1), g.first)
			out = msgp.AppendBool(out, k.budgets.copies.mustExist(&g.at, about))
		}
	}

	out = msgp.AppendArrayHeader(out, uint32(guardItemSize*len(e.logs)))
	for _, pair := range e.logs {
		record := pair[0]
		log := pair[1]
		out = msgp.AppendInt(msgp.AppendInt(out, e.number(record)), e.number(log))
		out = msgp.AppendInt32(out, log.rule)
	}
	return out
}

// collect finds the distinct rules, keys and counters, and counts the steps' numbers.
func (e *encoder) collect(b *batch) (numbers int) {
	e.rules = e.rules[:0]
	e.groups = e.groups[:0]
	e.refs = e.refs[:0]
	e.logs = e.logs[:0]
	e.hasBudgets = false
	clear(e.ruleNumbers)
	clear(e.groupNumbers)
	clear(e.positions)
	for i := 0; i < len(b.steps); i += b.steps[i].run {
		step := &b.steps[i]
		step.run = b.runAt(i)
		numbers += 1 + chargeSize*(step.end-step.start)
		if step.ticket.Action != store.NoTicket {
			numbers += ticketSize
		}
		if hasRecord(step.ticket.Action) {
			// The record lives with the first counter, for one Cluster slot.
			at := location{table: ticketTable, kind: algorithm.TicketRecord, shard: step.ticket.ID[0] % shardCount}
			if step.end > step.start {
				at.shard = b.charges[step.start].shard
			}
			e.refs = append(
				e.refs,
				e.refer(at, field{fieldSize, step.ticket.ID}, e.ruleNumber(terms{rule: &e.ticketRule})),
			)
		}
		for j := step.start; j < step.end; j++ {
			c := &b.charges[j]
			rule := e.ruleNumber(terms{c.Rule, c.Floor, c.Mode, c.Otherwise})
			ref := e.refer(locate(&c.Charge, c.shard, c.field), c.field, rule)
			e.refs = append(e.refs, ref)
			if isBudget(&c.Charge) {
				e.noteBudget(c, ref)
			}
		}
	}
	return numbers
}

func (e *encoder) noteBudget(c *queuedCharge, ref counterRef) {
	e.hasBudgets = true
	if c.Rule.Kind == algorithm.SlidingLog {
		record := e.refer(budgetHash(c.Table, c.Rule, c.shard), c.field, e.ruleNumber(terms{rule: &e.recordRule}))
		e.logs = append(e.logs, [2]counterRef{record, ref})
		ref = record
	}
	e.groups[ref.group].isBudget = true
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

func (e *encoder) refer(at location, f field, rule int) counterRef {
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
	return counterRef{number, position, int32(rule)}
}

func (e *encoder) appendGroups(out []byte) []byte {
	e.keys = e.keys[:0]
	out = msgp.AppendArrayHeader(out, uint32(len(e.groups)))
	next := 1
	for i := range e.groups {
		g := &e.groups[i]
		g.first = next
		next = next + len(g.fields)
		e.name = g.at.appendName(e.name[:0], e.namespace)
		e.keys = append(e.keys, string(e.name))
		out = appendGroup(out, g.rule, g.fields)
	}
	return out
}

func appendGroup(out []byte, rule int, fields []field) []byte {
	out = msgp.AppendInt(msgp.AppendArrayHeader(out, uint32(1+len(fields))), rule)
	for i := range fields {
		out = msgp.AppendStringFromBytes(out, fields[i].bytes[:fields[i].size])
	}
	return out
}

func (e *encoder) appendSteps(out []byte, b *batch) []byte {
	refs := e.refs
	appendCounter := func(out []byte) []byte {
		ref := refs[0]
		refs = refs[1:]
		return msgp.AppendInt(out, e.number(ref))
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
	if r.Calendar == algorithm.Epoch && r.End == 0 {
		return msgp.AppendBool(out, false)
	}
	// An instant an hour back, and the ends of the two windows from there on.
	from := about - 3600e6
	end := r.WindowEnd(from)
	out = msgp.AppendInt64(msgp.AppendArrayHeader(out, 3), from)
	return msgp.AppendInt64(msgp.AppendInt64(out, end), r.WindowEnd(end))
}
