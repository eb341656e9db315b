package carry

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// Times are in microseconds.
const (
	hour = 3600e6
	// longestMemory bounds how long a token bucket's table is still read after the policy has
	// stopped using it.
	longestMemory = 366 * 24 * hour
	// maxMembers bounds the tables that are remembered for one limit, and thereby the counters that
	// one charge reads.
	maxMembers = 16
)

// Limit describes one version of a limit.
type Limit struct {
	// Family is a name that is equal for all versions that count the same keys in the same unit.
	Family string
	Table  *store.Table
	Rule   *algorithm.Rule
	// Decimals is the number of decimals of the limit's unit.
	Decimals int
}

// member is a table that a limit uses or has used.
type member struct {
	Limit
	// retired is when a node found the table to be out of use, or 0 while it is in use.
	retired int64
}

// family is what a node knows of the tables of one limit. The store keeps the same record in a note
// (a versioned text), so that a node which never ran an earlier version still learns of that
// version's table.
type family struct {
	// members is keyed by the table's name.
	members map[string]member
	inUse   []Limit
	// text and version are the store's record of the limit's tables, as the node last saw it.
	text    string
	version int64
}

// opened returns a copy of the rule that is not closed. A limit that denies everything may have
// overrides that do count, and their counters must be read under an open rule.
func opened(rule *algorithm.Rule) *algorithm.Rule {
	open := *rule
	if open.Closed && open.Kind.IsBucket() {
		open = algorithm.NewBucket(open.Kind, 1, 24*hour)
	}
	open.Closed = false
	return &open
}

// emptyBy returns an instant by which all the counters of a table that is no longer in use have
// expired.
func (m *member) emptyBy() int64 {
	if r := m.Rule; r.Kind.IsBucket() {
		// An override may have a slower rate or a larger burst, and a counter may be in debt,
		// so allow four times as long as a refill takes.
		fourRefills := 4e6 * float64(r.Limit+1) / r.PerSecond()
		return m.retired + int64(min(max(fourRefills, hour), longestMemory))
	}
	return m.retired + 2*m.Rule.Period + m.Rule.Period/8
}

// updateMembers marks the members that this node uses, retires the others, and forgets the members
// whose counters have all expired.
func (f *family) updateMembers(now int64) {
	for name, m := range f.members {
		if m.retired == 0 {
			m.retired = max(now, 1)
			f.members[name] = m
		}
		if now >= m.emptyBy() {
			delete(f.members, name)
		}
	}
	for _, l := range f.inUse {
		f.members[l.Table.Name] = member{Limit: l}
	}
	for len(f.members) > maxMembers {
		oldest := slices.MinFunc(slices.Collect(maps.Values(f.members)), func(a, b member) int {
			return cmp.Compare(a.lastUsed(), b.lastUsed())
		})
		delete(f.members, oldest.Table.Name)
	}
}

// lastUsed returns when the table was retired, or the far future if it is in use.
func (m *member) lastUsed() int64 {
	if m.retired == 0 {
		return math.MaxInt64
	}
	return m.retired
}

// encode returns the list of the limit's tables as the store keeps it. The encoding is a stored
// format.
func (f *family) encode() string {
	var b []byte
	for _, name := range slices.Sorted(maps.Keys(f.members)) {
		m := f.members[name]
		b = (&store.Charge{Table: m.Table, Rule: m.Rule}).Pack(b)
		b = binenc.Ints(b, int64(m.Decimals), m.retired)
	}
	return string(b)
}

// learn adds the tables in text, which comes from encode. What text says of a table replaces what
// the node knew.
func (f *family) learn(text string, unpacker *store.Unpacker) {
	for r := binenc.NewReader([]byte(text)); r.More(); {
		c, ok := unpacker.Charge(r)
		m := member{Limit: Limit{Table: c.Table, Rule: c.Rule}}
		m.Decimals = int(r.Int())
		m.retired = r.Int()
		if ok && !r.Failed() && !c.Rule.Closed {
			f.members[c.Table.Name] = m
		}
	}
}

// usesUnnotedTable reports whether the limit has several tables, and the node uses a table that the
// store's record does not list yet.
func (f *family) usesUnnotedTable(unpacker *store.Unpacker) bool {
	noted := family{members: map[string]member{}}
	noted.learn(f.text, unpacker)
	return len(f.members) > 1 && slices.ContainsFunc(f.inUse, func(l Limit) bool {
		_, isNoted := noted.members[l.Table.Name]
		return !isNoted
	})
}

// inheritanceOf returns what the table own inherits from the limit's other tables, or nil if it
// inherits nothing.
func (f *family) inheritanceOf(own Limit, now int64) *inheritance {
	h := &inheritance{}
	for _, name := range slices.Sorted(maps.Keys(f.members)) {
		m := f.members[name]
		if name == own.Table.Name || !own.Rule.Continues(m.Rule) {
			continue
		}
		until := int64(math.MaxInt64)
		if m.retired != 0 {
			until = m.emptyBy()
		}
		if m.retired != 0 && own.Rule.Kind == algorithm.FixedWindow {
			// Usage from before the edit belongs to the window of the edit, and to no later one.
			until = own.Rule.WindowEnd(m.retired)
			h.keepOldEnd(&m, own.Rule, now)
		}
		if now < until {
			h.earlier = append(h.earlier, earlier{m.Table, m.Rule.Widened(), own.Decimals - m.Decimals, until})
		}
	}
	if len(h.earlier) == 0 {
		return nil
	}
	return h
}

// keepOldEnd sets oldEnd and newEnd if the window of the earlier table m ends a little before the
// window of the new rule, own. The earlier table's counters expire at that point, and the rest of
// the new window would otherwise give a whole allowance.
func (h *inheritance) keepOldEnd(m *member, own *algorithm.Rule, now int64) {
	if m.Rule.Kind != algorithm.FixedWindow || m.Rule.Period != own.Period {
		return
	}
	oldEnd := m.Rule.WindowEnd(m.retired)
	newEnd := own.WindowEnd(m.retired)
	if oldEnd < newEnd && newEnd-oldEnd < own.Period/2 && now < newEnd && (h.oldEnd == 0 || oldEnd < h.oldEnd) {
		h.oldEnd = oldEnd
		h.newEnd = newEnd
	}
}
