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
	// whole is the share that stands for 100% of a limit.
	whole = policy.Whole
	// loanWait is the wait, in microseconds, that is suggested for a cost which needs a larger
	// share.
	loanWait = second
	// maxViews bounds the ledgers that a node caches. A ledger that is not cached costs a second
	// call to the store.
	maxViews = 100_000
)

// split is this node's state for one limit that is split between regions.
type split struct {
	// rule is the whole limit's rule where no override applies.
	rule     *algorithm.Rule
	shares   map[string]int64
	allotted atomic.Pointer[allotment]
	// record is the table that stores the configured shares, in one entry for the whole limit.
	record *store.Table
	// notes is the table that stores each counter's ledger of loans, and demands are the tables
	// that measure demand. They use the same keys as the limit's own counters.
	notes   *store.Table
	demands [2]*store.Table
	// lent lists the counters that back up the loans to each other region. It is empty unless the
	// limit is a budget; see budget_loans.go.
	lent     []lentCounters
	lentRule *algorithm.Rule
}

// newSplit returns the state for a split limit. It treats the limit's shares as an edit of the
// shares in old, which is the limit's state under the previous policy, or nil.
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

// current returns the ledger without the accounts of regions that no longer have a share. So
// removing a lost region from the policy takes back what it borrowed.
func (sp *split) current(l ledger) ledger {
	isGone := func(a loan) bool { return sp.shares[a.region] == 0 }
	if slices.ContainsFunc(l, isGone) {
		return slices.DeleteFunc(slices.Clone(l), isGone)
	}
	return l
}

// splitOf returns the split limit that the charge belongs to, or nil if its limit is not split.
func (s *Store) splitOf(c *store.Charge) *split { return (*s.splits.Load())[c.Table.ID] }

// noteCharge returns a charge that checks or writes the stored ledger of loans for c's counter.
func (sp *split) noteCharge(c *store.Charge, mode store.Mode, rule *algorithm.Rule) store.Charge {
	return store.Charge{Table: sp.notes, Key: c.Key, Rule: rule, Mode: mode}
}

// partOf returns the rule for a share of a limit. For a share of zero, the rule has no room but is
// not Closed, so that the store still reads its counter.
func partOf(rule *algorithm.Rule, share int64) algorithm.Rule {
	part := rule.Part(max(share, 1), whole)
	if share == 0 {
		part.Limit = 0
		part.Spare = 0
	}
	return part
}

// view is one counter's ledger of loans, as this node last saw it.
type view struct {
	ledger ledger
	// guard is a rule under which a charge on the stored ledger fits only if the ledger has not
	// changed since this node read it.
	guard *algorithm.Rule
}

// views caches ledgers by counter, and the rules for shares. It is safe for concurrent use.
type views struct {
	mu     sync.Mutex
	byName map[store.Counter]view
	// noLedger is the rule under which a charge on a counter's ledger fits only if no ledger is
	// stored.
	noLedger algorithm.Rule
	// parts interns the rule for each share, so that a batch of charges sends that rule only once.
	parts map[part]*algorithm.Rule
}

type part struct {
	rule  algorithm.Rule
	share int64
}

// learn decodes, caches and returns the ledger in the outcome of a charge from noteCharge.
// Outcome.Note must be set, as it is when the charge expected another version.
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

// rules returns the rule for this region's share of the charge's limit, and the cached ledger on
// which that share is based.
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

// Rule returns the rule for this region's last known share of the charge's limit, or the charge's
// own rule if the limit is not split. It does no I/O.
func (s *Store) Rule(c *store.Charge) *algorithm.Rule {
	if sp := s.splitOf(c); sp != nil {
		own, _ := s.rules(c, sp)
		return own
	}
	return c.Rule
}

// IsSplit reports whether any of the step's counters is split among regions.
func (s *Store) IsSplit(step *store.Step) bool {
	return len(*s.splits.Load()) > 0 &&
		slices.ContainsFunc(step.Charges, func(c store.Charge) bool { return s.splitOf(&c) != nil })
}

// guarded is a copy of a step in which split limits have the rule for this region's share. For each
// split charge, further charges follow the step's own: a check of the ledger's version, a count of
// the demand, and for a budget the checks of its loan counters.
type guarded struct {
	store.Step
	// whole is the original step.
	whole *store.Step
	// from lists the index of each charge on a split limit, and guards the index of the first
	// charge that was added for each.
	from, guards []int
	// damaged lists the charges whose ledgers show less than the region has lent, because the store
	// lost data.
	damaged []store.Charge
}

// guard returns a copy of the step that charges this region's shares, and that the store refuses if
// a cached ledger is out of date. It counts demand only if first is set, so that a retry is not
// counted twice.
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

// copyOutcomes copies the outcomes of an applied guarded step to the original, and updates the
// cached ledgers and the watch list. It reports whether the step must be retried, because it was
// judged by an outdated or damaged ledger and so charged nothing.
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
		// added holds the check of the ledger's version, the count of demand, and then the checks
		// of the loan counters.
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

// applyHere applies a step that has no counter whose home is another region.
func (s *Store) applyHere(ctx context.Context, step *store.Step) error {
	if !s.IsSplit(step) {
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

// retry repairs any damaged ledgers and applies the step again, until it is judged by current
// ledgers. It gives up after 8 tries, or when the local timeout has passed since start.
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

// applyEachHere is like applyHere for many steps, which it sends to the local store in one batch.
func (s *Store) applyEachHere(ctx context.Context, steps []*store.Step) {
	sent := slices.Clone(steps)
	guards := make([]*guarded, len(steps))
	for i, step := range steps {
		if s.IsSplit(step) {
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
