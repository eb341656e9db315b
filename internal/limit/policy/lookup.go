package policy

import (
	"cmp"
	"crypto/sha256"
	"slices"
	"sync/atomic"
)

// Lookup finds a row by one attribute. The row's columns become attributes, and
// may give it rates of its own.
type Lookup struct {
	Table string

	policy      *Policy
	by          attribute
	denyUnknown bool
	file        *fileRef
	// settings are those of each limit, for a row to change.
	settings map[string]quotaSettings
	// rows change without a new policy version.
	rows atomic.Pointer[rows]
}

type rows struct {
	// digest is that of the file, which a policy's load and its watcher both read.
	digest  [sha256.Size]byte
	columns []attribute
	// byKey gives a row's number. Its cells are at that times len(columns).
	byKey map[string]int32
	cells []string
	// quotas has one for each row, or nil, for the limits that have a column.
	quotas map[string][]*Quota
	// smallestQuotas has the least of those for each limit.
	smallestQuotas map[string]*Quota
	count          int
	// warnings has the doubts about the columns, and about the rows' own quotas.
	warnings []string

	// tableColumns names a table's columns. A patch has the rows of the patched keys that
	// are not removed, and lies over all the others.
	tableColumns []string
	base         *rows
	patched      map[string]bool
}

func (p *parser) parseLookup(n *node) {
	fields := p.Fields(n, "lookup", "table", "by", "file", "unknown")
	l := &Lookup{policy: p.policy, file: p.parseFileRef(fields["file"], "file"), settings: map[string]quotaSettings{}}
	l.Table, _ = p.Text(fields["table"], "table")
	l.denyUnknown = p.Choice(fields["unknown"], "unknown", "allow", "deny") == 1
	by, ok := p.Text(fields["by"], "by")
	if l.file == nil && l.Table != "" && !IsRegion(l.Table) {
		p.Fail(
			fields["table"],
			"use 1 to 63 letters, digits or any of . _ -",
			"%.64q cannot be a table's name",
			l.Table,
		)
	}
	if !ok || l.file == nil && l.Table == "" {
		p.Fail(
			n,
			"write it like {by: api_key, file: customers.csv}, or with a control plane {by: api_key, table: customers}",
			"lookup needs by, and a file or a table",
		)
	} else if p.checkAttributeName(fields["by"], by) {
		p.refuseClientSupplied(fields["by"], by, "another's row")
	}
	l.by = p.policy.attributes.add(by)
	p.policy.Lookup = l
	l.rows.Store(&rows{})
}

// File is the path of the rows. It is empty if they are a control plane's, or there is no lookup.
func (l *Lookup) File() string {
	if l == nil || l.file == nil {
		return ""
	}
	return l.file.path
}

// Len is the number of rows.
func (l *Lookup) Len() int { return l.rows.Load().count }

func (l *Lookup) gives(a attribute) bool {
	return l != nil && slices.Contains(l.rows.Load().columns, a)
}

// find adds the row's attributes to the request, in place of any that it had.
func (l *Lookup) find(e *Evaluation) {
	rows := l.rows.Load()
	key := e.request.values[l.by].text
	if fault := e.request.values[l.by].fault; fault != 0 {
		// The caller may have any row, so every column is as unknown as the key.
		e.unreadKey = unreadField{l.by, fault}
		e.unreadRows = cmp.Or(rows.base, rows)
		if l.denyUnknown {
			e.needed = e.unreadKey
		}
		return
	}
	if rows.base != nil && !rows.patched[key] {
		rows = rows.base
	}
	row, found := rows.byKey[key]
	if !found {
		e.UnknownCaller = l.denyUnknown
		return
	}
	e.rowQuotas = rows.quotas
	e.row = row
	e.hasRow = true
	e.rowColumns = rows.columns
	for i, a := range rows.columns {
		text := rows.cells[int(row)*len(rows.columns)+i]
		e.request.set(a, value{text: text, present: text != ""})
	}
}

// Quotas lists the quotas that one of the limit's counters may be under: its own, its overrides',
// and the smallest that a row of the lookup gives it, leaving out rows that deny all.
func (p *Policy) Quotas(l *Limit) []*Quota {
	quotas := []*Quota{l.Quota}
	for _, o := range l.overrides {
		quotas = append(quotas, o.quota)
	}
	if p.Lookup == nil {
		return quotas
	}
	for layer := p.Lookup.rows.Load(); layer != nil; layer = layer.base {
		if q := layer.smallestQuotas[l.Name]; q != nil {
			quotas = append(quotas, q)
		}
	}
	return quotas
}
