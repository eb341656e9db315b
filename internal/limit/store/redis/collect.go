package redis

import (
	"slices"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// A call names each of its rules, keys and counters once, and its steps refer to them by number. This
// file finds and numbers them, and request.go writes them out.

// group is one Redis key of a batch, with the fields that the batch uses.
type group struct {
	at     location
	rule   int
	fields []field
	first  int // number of its first counter
	// isBudget marks a hash of budgets' counters, or of the totals of budgets that are sliding
	// logs.
	isBudget bool
}

// counterRef is one use of a counter: the index of its group, its index in that group, and the
// number of its rule.
type counterRef struct{ group, position, rule int32 }

// collect finds the call's steps and their distinct rules, keys and counters, and returns the length
// of the array of steps.
func (e *encoder) collect(b *batch) (numbers int) {
	e.rules = e.rules[:0]
	e.groups = e.groups[:0]
	e.refs = e.refs[:0]
	e.logs = e.logs[:0]
	e.hasBudgets = false
	clear(e.ruleNumbers)
	clear(e.groupNumbers)
	clear(e.recentGroups[:])
	e.steps = e.steps[:0]
	for i := 0; i < len(b.steps); i++ {
		step := &b.steps[i]
		if !e.lanes.has(step.lane) {
			continue
		}
		sent := sentStep{index: i}
		step.run = b.runAt(i)
		i += step.run - 1
		numbers += 1 + chargeSize*(step.end-step.start)
		if step.ticket.Action != store.NoTicket {
			numbers += ticketSize
		}
		if hasRecord(step.ticket.Action) {
			// The ticket's record goes in the first counter's shard, so both are in one Cluster
			// slot.
			at := location{table: ticketTable, kind: algorithm.TicketRecord, shard: step.ticket.ID[0] % shardCount}
			if step.end > step.start {
				at.shard = b.charges[step.start].shard
			}
			rule := e.ruleNumber(terms{rule: &e.ticketRule})
			e.refs = append(e.refs, e.refer(at, field{fieldSize, step.ticket.ID}, rule))
		}
		sent.firstRef = len(e.refs)
		e.steps = append(e.steps, sent)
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

// noteBudget marks the hash of a budget's counter, so that the script checks it for lost data and
// returns its values. For a sliding log, it also adds the hash field with the log's total to the
// batch.
func (e *encoder) noteBudget(c *queuedCharge, ref counterRef) {
	e.hasBudgets = true
	if c.Rule.Kind == algorithm.SlidingLog {
		record := e.refer(budgetHash(c.Table, c.Rule, c.shard), c.field, e.ruleNumber(terms{rule: &e.recordRule}))
		e.logs = append(e.logs, [2]counterRef{record, ref})
		ref = record
	}
	e.groups[ref.group].isBudget = true
}

// hasRecord reports whether the action uses a ticket's record in Redis, as Open, Finish and Renew
// do.
func hasRecord(action store.TicketAction) bool { return action != store.NoTicket && action < store.Try }

// ruleNumber returns the number of the terms within the batch, and adds them if they are new.
func (e *encoder) ruleNumber(t terms) int {
	// Most batches have a few rules, which a linear search finds faster than a map does.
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

// refer returns a reference to a counter, and adds its key and field to the batch if they are new.
func (e *encoder) refer(at location, f field, rule int) counterRef {
	number := e.groupNumber(at, rule)
	// A batch's keys spread over all shards, so a group has few fields.
	g := &e.groups[number]
	position := slices.Index(g.fields, f)
	if position < 0 {
		position = len(g.fields)
		g.fields = append(g.fields, f)
	}
	return counterRef{number, int32(position), int32(rule)}
}

// groupNumber returns the index of a key's group, and adds the group if it is new.
func (e *encoder) groupNumber(at location, rule int) int32 {
	recent := &e.recentGroups[(rule*shardCount+int(at.shard))%len(e.recentGroups)]
	if *recent > 0 && e.groups[*recent-1].at == at {
		return *recent - 1
	}
	number, ok := e.groupNumbers[at]
	if !ok {
		number = int32(len(e.groups))
		e.groupNumbers[at] = number
		// Reuse the array of fields that an earlier batch left at this position.
		var fields []field
		if len(e.groups) < cap(e.groups) {
			fields = e.groups[:number+1][number].fields[:0]
		}
		e.groups = append(e.groups, group{at: at, rule: rule, fields: fields})
	}
	*recent = number + 1
	return number
}

// numberCounters numbers the groups' counters and sets the keys. It returns the number of
// counters, and the number of values that the groups take in the input.
func (e *encoder) numberCounters() (counters, values int) {
	e.keys = e.keys[:0]
	next := 1
	for i := range e.groups {
		g := &e.groups[i]
		g.first = next
		next += len(g.fields)
		values += 2 + len(g.sentFields())
		e.keys = append(e.keys, e.nameOf(&g.at))
	}
	return next - 1, values
}

// nameOf returns the name of a key.
func (e *encoder) nameOf(at *location) string {
	const maxNames = 4096
	name, ok := e.names[*at]
	if ok {
		return name
	}
	name = at.name(e.namespace)
	if !at.kind.HasEntries() {
		if len(e.names) >= maxNames {
			clear(e.names)
		}
		e.names[*at] = name
	}
	return name
}

// sentFields returns the fields of a hash, and none for a key that is one counter by itself.
func (g *group) sentFields() []field {
	if g.at.kind.HasEntries() {
		return nil
	}
	return g.fields
}

// number returns the number by which the script knows a counter. It is valid after numberCounters.
func (e *encoder) number(ref counterRef) int { return e.groups[ref.group].first + int(ref.position) }
