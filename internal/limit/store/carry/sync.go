package carry

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// noteLife is how long the store keeps the record of a limit's tables, which is longer than any
	// window. The record is rewritten once it is noteAge old.
	noteLife = 3 * longestMemory
	noteAge  = 24 * hour
	// syncRounds bounds the attempts to write a record of a limit's tables that other nodes keep
	// changing.
	syncRounds = 5
)

var errContended = errors.New("other nodes keep changing the record of a limit's tables")

// SetLimits sets the limits that are in use. before lists the limits that this node used until now.
// It takes effect at once, with what the node already knows. It reports whether the limits' tables
// now differ from the store's records as last seen, in which case the caller should call Sync. It
// does no I/O, but waits for a Sync in progress.
func (s *Store) SetLimits(inUse, before []Limit) (changed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	families := map[string]*family{}
	for _, l := range inUse {
		if families[l.Family] == nil {
			families[l.Family] = &family{members: map[string]member{}}
		}
		l.Rule = opened(l.Rule)
		families[l.Family].inUse = append(families[l.Family].inUse, l)
	}
	for name, f := range families {
		if old := s.families[name]; old != nil {
			f.members = old.members
			f.text = old.text
			f.version = old.version
		} else {
			f.learn(string(s.unused[name]), &s.unpacker)
		}
	}
	for _, l := range before {
		if f := families[l.Family]; f != nil {
			l.Rule = opened(l.Rule)
			f.members[l.Table.Name] = member{Limit: l}
		}
	}
	s.keepUnused(families)
	s.families = families
	s.publish()
	for _, f := range families {
		changed = changed || f.encode() != f.text
	}
	return changed
}

// keepUnused remembers the tables of limits that are no longer in use, for as long as their
// counters count, since a rollback may bring those limits back after the store has lost its
// records.
func (s *Store) keepUnused(inUse map[string]*family) {
	unused := s.known()
	maps.DeleteFunc(unused, func(name string, _ []byte) bool { return inUse[name] != nil })
	for name, text := range unused {
		f := &family{members: map[string]member{}}
		f.learn(string(text), &s.unpacker)
		// A node starts with an empty policy, which must not retire any table.
		if len(inUse)+len(s.families) > 0 {
			f.updateMembers(s.clock())
		}
		unused[name] = []byte(f.encode())
	}
	maps.DeleteFunc(unused, func(_ string, text []byte) bool { return len(text) == 0 })
	s.unused = unused
}

// publish updates each limit's list of tables, and replaces s.inheritances, which steps read. The
// caller holds the lock.
func (s *Store) publish() {
	now := s.clock()
	inheritances := map[uint64]*inheritance{}
	for _, f := range s.families {
		f.updateMembers(now)
		// A table that the policy no longer uses must also count the usage in the limit's other
		// tables, since calls under the previous version may still be in flight.
		for _, m := range f.members {
			if h := f.inheritanceOf(m.Limit, now); h != nil {
				inheritances[m.Table.ID] = h
			}
		}
	}
	if len(inheritances) == 0 {
		s.inheritances.Store(nil)
		return
	}
	s.inheritances.Store(&inheritances)
}

// Sync merges what the node knows of each limit's tables with the store's record, and drops the
// tables that no longer count. It blocks for a few round trips. After an error, call it again.
func (s *Store) Sync(ctx context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.publish()
	names := slices.Collect(maps.Keys(s.families))
	for round := 0; len(names) > 0; round++ {
		if round == syncRounds {
			return errContended
		}
		var err error
		names, err = s.syncOnce(ctx, names)
		if err != nil {
			return err
		}
	}
	return nil
}

// syncOnce tries once to check or write the store's record of each named limit's tables. It returns
// the names whose records had changed in the store, which need another try.
func (s *Store) syncOnce(ctx context.Context, names []string) (again []string, err error) {
	now := s.clock()
	table := store.NewTable(store.Own, "tables", "")
	steps := make([]*store.Step, len(names))
	for i, name := range names {
		f := s.families[name]
		f.updateMembers(now)
		c := store.Charge{Table: table, Mode: store.Peek, Rule: &algorithm.Rule{Kind: algorithm.Note, Limit: f.version}}
		if text := f.encode(); text != f.text || now-f.version > noteAge {
			c.Mode = store.Enforce
			c.Cost = 1
			c.Rule.Text = text
			c.Rule.Period = noteLife
		}
		c.Key.Set([]byte(name))
		steps[i] = &store.Step{Charges: []store.Charge{c}}
	}
	s.Store.ApplyEach(ctx, steps)
	for i, step := range steps {
		f := s.families[names[i]]
		c := &step.Charges[0]
		switch {
		case step.Err != nil:
			err = step.Err
		case c.Outcome.Wait != 0:
			f.text = c.Outcome.Note
			f.version = c.Outcome.Remaining
			f.learn(f.text, &s.unpacker)
			again = append(again, names[i])
		case c.Outcome.Charged:
			s.hasIntroduced = s.hasIntroduced || f.usesUnnotedTable(&s.unpacker)
			f.text = c.Rule.Text
			f.version = c.Outcome.Remaining
		}
	}
	return again, err
}

// TakeIntroduced reports whether, since the last call, a Sync has added a new table to the store's
// record of a limit that has other tables. The other nodes must then be told to sync. It waits for
// a Sync in progress.
func (s *Store) TakeIntroduced() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	hasIntroduced := s.hasIntroduced
	s.hasIntroduced = false
	return hasIntroduced
}

// HasLimits reports whether any limit's usage would be carried through an edit. It waits for a Sync
// in progress.
func (s *Store) HasLimits() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.families) > 0
}

// Known returns the encoded list of each limit's tables, by Limit.Family, to be passed to Learn
// after a restart. It waits for a Sync in progress.
func (s *Store) Known() map[string][]byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.known()
}

func (s *Store) known() map[string][]byte {
	known := maps.Clone(s.unused)
	if known == nil {
		known = map[string][]byte{}
	}
	for name, f := range s.families {
		known[name] = []byte(f.encode())
	}
	return known
}

// Learn takes over the map that Known returned before a restart, in case the store has lost its
// records or is down. Call it before SetLimits.
func (s *Store) Learn(known map[string][]byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unused = known
}
