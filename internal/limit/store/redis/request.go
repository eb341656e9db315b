package redis

import (
	"github.com/tinylib/msgp/msgp"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// A script call has up to three arguments in MessagePack, which Lua decodes in a single C call each.
// The first, the input, is a sequence of these values:
//
//	now     0, unless a test sets the clock.
//	slack   How long a key outlives its counters.
//	keys    An array of the keys in a wide call, which declares none, and otherwise false.
//	layout  The positions in the input of the first plain step and of the first group, and whether
//	        there are steps that are not plain.
//	plain   The terms and then the steps that plain.go describes.
//	groups  For each key, the number of its fields, the number of a rule, and then the fields.
//
// The second describes all steps in full. The script decodes it only if plain.lua leaves some step.
// It is a sequence of three arrays:
//
//	rules   A map for each distinct combination of rule, mode, floor and otherwise.
//	steps   One flat array. A step begins with its count of charges. A step with a ticket begins
//	        instead with -1-count, action, record, life and holder; Try and Undo have no record,
//	        and have their receipts in place of life. Then come the counter, rule and cost of each
//	        charge. A run, which is a series of equal steps of one charge each, is written once,
//	        with runMark plus its length in place of the count.
//	slots   For each step, the position of its first level in the reply, or 0 if it is not plain.
//
// The third is the guard. Only a call with budgets has one, and its last key is then the lane's
// marker. The guard has the node's name, epoch and last stamp, and two lists. The first has, for each
// hash of budgets, its group, its first counter and whether it must exist. The second has, for each
// sliding log, its record, its counter and its rule.
//
// Positions, rules, groups and counters are numbered from 1.

const (
	// inputHeadSize is the number of values in the input before the terms.
	inputHeadSize = 6
	// maxLooseValues is the most values of an input that are sent as a sequence. More are wrapped in
	// an array, since a Lua function can return at most 8,000.
	maxLooseValues = 7000
	// runMark is added to the length of a series of equal steps, to tell that length from a count
	// of charges.
	runMark = 1 << 24
	// chargeSize is the number of values that a charge takes in the steps.
	chargeSize = 3
	// ticketSize is the number of values that a ticket adds to its step.
	ticketSize = 4
	// guardSize is the number of values in the guard, the part of the argument by which the script
	// checks that no budget was lost.
	guardSize = 5
	// guardItemSize is the number of values for each hash and for each log in the guard's two
	// lists.
	guardItemSize = 3
)

// sentStep is a step, or a run of equal steps, of a call.
type sentStep struct {
	// index is the step's index in the batch, and firstRef is the index in encoder.refs of its first
	// charge.
	index, firstRef int
	// slot is the position of its first level in the reply, or 0 if it is not plain.
	slot int
}

// clocks has the times that a call is encoded with, in microseconds.
type clocks struct {
	// test is the time of a test's clock, or else 0, which tells a script to use the clock of Redis.
	test int64
	// local is the node's time, and about is its estimate of the time in Redis.
	local, about int64
	// slack is how long a key outlives its counters.
	slack int64
}

func appendClock(out []byte, c clocks) []byte {
	return msgp.AppendInt64(msgp.AppendInt64(out, c.test), c.slack)
}

// encoder turns the steps that a batch has in some lanes into a script call. It then holds what is
// needed to decode the reply. Encoders are reused, so that encoding seldom allocates. An encoder is
// not safe for concurrent use.
type encoder struct {
	namespace string
	// lanes is the set of the call's lanes. The call is wide if there are several.
	lanes laneSet
	// steps lists the steps that are sent.
	steps []sentStep
	plain plainSteps
	// levels has what plain.lua has reported of each plain charge.
	levels []int64

	rules        []terms
	ruleNumbers  map[terms]int
	groups       []group
	groupNumbers map[location]int32
	// recentGroups saves most look-ups in groupNumbers. For a rule and a shard, it has 1 plus the index
	// of the group that was last used with them, or 0.
	recentGroups [4 * shardCount]int32
	// refs holds an element for each ticket's record and each charge, in the order of the steps.
	refs []counterRef
	// logs lists each sliding log that is a budget, as the hash field with its total and then the
	// log itself.
	logs       [][2]counterRef
	hasBudgets bool
	// epoch is the node's position.epoch when it last encoded a batch with budgets.
	epoch int64

	// keys and arguments are the call's KEYS and ARGV. The arguments are parts of packed.
	keys      []string
	arguments [][]byte
	packed    []byte
	// names caches the names of hashes.
	names      map[location]string
	ticketRule algorithm.Rule
	recordRule algorithm.Rule
}

func newEncoder(namespace string) *encoder {
	return &encoder{
		namespace:    namespace,
		ruleNumbers:  map[terms]int{},
		groupNumbers: map[location]int32{},
		names:        map[location]string{},
		ticketRule:   algorithm.Rule{Kind: algorithm.TicketRecord},
		recordRule:   logRecordRule(),
	}
}

// logRecordRule returns the rule by which the script reads the stored total of a budget's sliding
// log, which has the form of a fixed window.
func logRecordRule() algorithm.Rule { return algorithm.Rule{Kind: algorithm.FixedWindow} }

// encode sets the keys and arguments of a call for the batch's steps in those lanes. k is the keeper
// of the first lane. Only a call for a single lane may have budgets.
func (e *encoder) encode(b *batch, lanes laneSet, k *keeper, at clocks) {
	e.lanes = lanes
	numbers := e.collect(b)
	counters, groupValues := e.numberCounters()
	hasOthers := e.plain.choose(e, b, counters, at.about)
	values := inputHeadSize + e.plain.termsValues() + len(e.plain.steps) + groupValues

	out := e.packed[:0]
	if values > maxLooseValues {
		out = msgp.AppendArrayHeader(out, uint32(values))
	}
	out = e.appendUndeclaredKeys(appendClock(out, at))
	out = e.plain.append(appendLayout(out, e.plain.termsValues(), len(e.plain.steps), hasOthers))
	for i := range e.groups {
		out = appendGroup(out, e.groups[i].rule, e.groups[i].sentFields())
	}
	inputEnd := len(out)
	out = appendRules(out, e.rules, at.about)
	out = e.appendSteps(msgp.AppendArrayHeader(out, uint32(numbers)), b)
	out = msgp.AppendArrayHeader(out, uint32(len(e.steps)))
	for _, sent := range e.steps {
		out = msgp.AppendInt(out, sent.slot)
	}
	fullEnd := len(out)
	if e.hasBudgets {
		out = e.appendGuard(out, k, at.about)
	}
	e.packed = out
	e.arguments = append(e.arguments[:0], out[:inputEnd], out[inputEnd:fullEnd])
	if e.hasBudgets {
		e.arguments = append(e.arguments, out[fullEnd:])
	}
}

// appendLayout appends the layout of an input that has that many values of terms and of plain steps.
func appendLayout(out []byte, termsValues, stepValues int, hasOthers bool) []byte {
	firstStep := inputHeadSize + termsValues + 1
	return msgp.AppendBool(msgp.AppendInt(msgp.AppendInt(out, firstStep), firstStep+stepValues), hasOthers)
}

// argumentTexts returns a copy of the arguments as strings.
func (e *encoder) argumentTexts() []string {
	all := string(e.packed)
	texts := make([]string, len(e.arguments))
	for i, argument := range e.arguments {
		texts[i] = all[:len(argument)]
		all = all[len(argument):]
	}
	return texts
}

// appendUndeclaredKeys appends the keys of a wide call, and leaves it none to declare.
func (e *encoder) appendUndeclaredKeys(out []byte) []byte {
	if !e.lanes.hasSeveral() {
		return msgp.AppendBool(out, false)
	}
	out = msgp.AppendArrayHeader(out, uint32(len(e.keys)))
	for _, key := range e.keys {
		out = msgp.AppendString(out, key)
	}
	e.keys = e.keys[:0]
	return out
}

// appendGuard appends the values by which the script checks that Redis has lost none of the
// budgets, and adds the key k.marker to the keys.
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

func appendGroup(out []byte, rule int, fields []field) []byte {
	out = msgp.AppendInt(msgp.AppendInt(out, len(fields)), rule)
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
	for _, sent := range e.steps {
		step := &b.steps[sent.index]
		t := &step.ticket
		switch {
		case step.run > 1:
			out = msgp.AppendInt(out, runMark+step.run)
		case t.Action == store.NoTicket:
			out = msgp.AppendInt(out, step.end-step.start)
		default:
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
