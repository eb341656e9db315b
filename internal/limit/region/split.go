package region

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	whole = policy.Whole
	// loanWait is suggested for a cost that only a larger share has room for.
	loanWait = second
	// maxViews bounds what a node remembers. A ledger that it forgot costs a second call.
	maxViews = 100_000
)

// split is a limit that regions share.
type split struct {
	// rule is the limit's where no override applies.
	rule     *algorithm.Rule
	shares   map[string]int64
	allotted atomic.Pointer[allotment]
	// record has the allotment, in one note for the whole limit.
	record *store.Table
	// Beside each counter are its ledger, and a count of its demand.
	notes   *store.Table
	demands [2]*store.Table
	// lent is empty unless the limit is a budget; see budget_loans.go.
	lent     []lentCounters
	lentRule *algorithm.Rule
}

// newSplit continues from the split that the limit had before, which may be nil.
func (s *Store) newSplit(l *policy.Limit, old *split) *split {
	beside := func(suffix string) *store.Table { return store.TableNamed(l.Table.Name + suffix) }
	sp := &split{
		rule:    &l.Quota.Rule,
		shares:  l.Sharing.Split,
		record:  beside(":shares"),
		notes:   beside(":loans"),
		demands: [2]*store.Table{beside(":demand"), beside(":demand2")},
	}
	sp.keepLoansDurable(l.Table, s.name)
	if old == nil {
		sp.allotted.Store(&allotment{shares: sp.shares})
	} else {
		sp.allotted.Store(old.allotted.Load().editedTo(sp.shares, s.name, sp.rule, s.clock.now()))
	}
	return sp
}

// current leaves out the accounts of regions that have no share any more, so that
// dropping a region that is lost takes back what it borrowed.
func (sp *split) current(l ledger) ledger {
	isGone := func(a loan) bool { return sp.shares[a.region] == 0 }
	if slices.ContainsFunc(l, isGone) {
		return slices.DeleteFunc(slices.Clone(l), isGone)
	}
	return l
}

func (s *Store) splitOf(c *store.Charge) *split { return (*s.splits.Load())[c.Table.ID] }

func (sp *split) noteCharge(c *store.Charge, mode store.Mode, rule *algorithm.Rule) store.Charge {
	return store.Charge{Table: sp.notes, Key: c.Key, Rule: rule, Mode: mode}
}

// partOf is never Closed for want of a share, so its counter can still be judged.
func partOf(rule *algorithm.Rule, share int64) algorithm.Rule {
	part := rule.Part(max(share, 1), whole)
	if share == 0 {
		part.Limit = 0
		part.Spare = 0
	}
	return part
}

// view is a ledger as a node last saw it, and the rule that fits only while it is still so.
type view struct {
	ledger ledger
	guard  *algorithm.Rule
}

type views struct {
	mu       sync.Mutex
	byName   map[store.Counter]view
	noLedger algorithm.Rule
	// parts gives charges of one share one rule, which a batch then sends once.
	parts map[part]*algorithm.Rule
}

type part struct {
	rule  algorithm.Rule
	share int64
}

// learn takes the outcome of a note that did not fit.
func (v *views) learn(name store.Counter, outcome *store.Outcome) view {
	learnt := view{readLedger(outcome.Note), &algorithm.Rule{Kind: algorithm.Note, Limit: outcome.Remaining}}
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.byName == nil || len(v.byName) >= maxViews {
		v.byName = map[store.Counter]view{}
	}
	v.byName[name] = learnt
	if outcome.Remaining == 0 {
		delete(v.byName, name)
	}
	return learnt
}

// rules gives the charge's rule for this region's share, and the view whose guard proves that share.
func (s *Store) rules(c *store.Charge, sp *split) (*algorithm.Rule, view) {
	v := &s.views
	v.mu.Lock()
	defer v.mu.Unlock()
	known, ok := v.byName[c.Counter()]
	if !ok {
		known.guard = &v.noLedger
	}
	now := s.clock.now()
	configured := sp.allotted.Load().share(s.name, c.Rule, now)
	name := part{rule: *c.Rule, share: sp.current(known.ledger).share(configured, now)}
	if v.parts[name] == nil {
		if v.parts == nil || len(v.parts) >= maxViews/10 {
			v.parts = map[part]*algorithm.Rule{}
		}
		v.parts[name] = new(partOf(c.Rule, name.share))
	}
	return v.parts[name], known
}

// Rule is what this region last knew to be its part of the charge's.
func (s *Store) Rule(c *store.Charge) *algorithm.Rule {
	if sp := s.splitOf(c); sp != nil {
		own, _ := s.rules(c, sp)
		return own
	}
	return c.Rule
}

func (s *Store) isSplit(step *store.Step) bool {
	return len(*s.splits.Load()) > 0 &&
		slices.ContainsFunc(step.Charges, func(c store.Charge) bool { return s.splitOf(&c) != nil })
}

// guarded is a step with this region's shares in place of whole limits. After the
// step's own charges come a guard, a demand and any guards on its loans, for each that is split.
type guarded struct {
	store.Step
	whole *store.Step
	// from has the index of each split charge, and guards that of the first charge that it added.
	from, guards []int
	// damaged has the charges whose ledgers have lost a loan.
	damaged []store.Charge
}

// guard counts demand only for the first try of a step.
func (s *Store) guard(step *store.Step, first bool) *guarded {
	g := &guarded{Step: store.Step{Ticket: step.Ticket, Receipts: step.Receipts}, whole: step}
	g.Charges = append(make([]store.Charge, 0, len(step.Charges)+2), step.Charges...)
	for i := range step.Charges {
		c := &step.Charges[i]
		sp := s.splitOf(c)
		if sp == nil {
			continue
		}
		own, known := s.rules(c, sp)
		g.Charges[i].Rule = own
		if step.Ticket.Action.Redeems() {
			continue
		}
		var demand int64
		if first && c.Mode != store.Peek && c.Mode != store.Refund && c.Cost <= c.Rule.Limit {
			demand = c.Cost
		}
		mode := min(c.Mode, store.Peek)
		now := s.clock.now()
		g.from = append(g.from, i)
		g.guards = append(g.guards, len(g.Charges))
		g.Charges = append(g.Charges, sp.noteCharge(c, mode, known.guard), sp.demandCharge(c, now, store.Force, demand))
		g.Charges = sp.appendLentGuards(g.Charges, c, mode, known.ledger, now)
	}
	return g
}

// copyOutcomes reports whether the step must be tried again, since it was judged by a
// ledger that has changed and so charged nothing.
func (s *Store) copyOutcomes(g *guarded) (again bool) {
	step := g.whole
	own := len(g.whole.Charges)
	s.clock.set(g.Now)
	onlyPeeks := !slices.ContainsFunc(step.Charges, func(c store.Charge) bool { return c.Mode != store.Peek })
	for n, i := range g.from {
		added := g.Charges[g.guards[n]:]
		if n+1 < len(g.guards) {
			added = g.Charges[g.guards[n]:g.guards[n+1]]
		}
		// added has the ledger's guard, the demand, and then the guards on the loan counters.
		switch {
		case added[0].Outcome.Wait != 0:
			s.views.learn(step.Charges[i].Counter(), &added[0].Outcome)
		case slices.ContainsFunc(added[2:], func(c store.Charge) bool { return c.Outcome.Wait != 0 }):
			g.damaged = append(g.damaged, step.Charges[i])
		default:
			continue
		}
		again = again || added[0].Mode == store.Enforce || onlyPeeks
	}
	for i := range step.Charges {
		step.Charges[i].Outcome = g.Charges[i].Outcome
	}
	for _, i := range g.from {
		c := &step.Charges[i]
		if c.Rule.Closed || c.Cost > c.Rule.Limit {
			continue
		}
		if c.Outcome.Wait == algorithm.Never {
			c.Outcome.Wait = loanWait
		}
		if !again && c.Mode != store.Peek {
			s.watched.add(c, c.Outcome.Wait != 0 || c.Outcome.Remaining < g.Charges[i].Rule.Limit/4)
		}
	}
	step.Now = g.Now
	step.Ticket.Found = g.Ticket.Found
	step.Receipts = g.Receipts[:min(len(g.Receipts), own)]
	return again
}

// applyHere is for a step with no counter at home elsewhere.
func (s *Store) applyHere(ctx context.Context, step *store.Step) error {
	if !s.isSplit(step) {
		return s.local.Apply(ctx, step)
	}
	start := time.Now()
	g := s.guard(step, true)
	if err := s.local.Apply(ctx, &g.Step); err != nil {
		return err
	}
	if again := s.copyOutcomes(g); !again {
		return nil
	}
	return s.retry(ctx, g, start)
}

var errLedgerKeepsChanging = store.NotApplied(
	errors.Join(store.ErrOverloaded, errors.New("a region's share keeps changing")),
)

func (s *Store) retry(ctx context.Context, g *guarded, start time.Time) error {
	const tries = 8
	ctx, cancel := context.WithDeadline(ctx, start.Add(s.localTimeout))
	defer cancel()
	for range tries {
		s.repairLedgers(ctx, g.damaged)
		g = s.guard(g.whole, false)
		if err := s.local.Apply(ctx, &g.Step); err != nil {
			return err
		}
		if again := s.copyOutcomes(g); !again {
			return nil
		}
	}
	return errLedgerKeepsChanging
}

func (s *Store) applyEachHere(ctx context.Context, steps []*store.Step) {
	sent := slices.Clone(steps)
	guards := make([]*guarded, len(steps))
	for i, step := range steps {
		if s.isSplit(step) {
			guards[i] = s.guard(step, true)
			sent[i] = &guards[i].Step
		}
	}
	s.local.ApplyEach(ctx, sent)
	for i, g := range guards {
		steps[i].Err = sent[i].Err
		if g != nil && g.Err == nil && s.copyOutcomes(g) {
			steps[i].Err = s.retry(ctx, g, time.Now())
		}
	}
}
