package policy

import (
	"cmp"
	"crypto/sha256"
	"slices"
	"sync/atomic"
)

// Lookup finds a caller's row in a table by one attribute. The row's columns become attributes of
// the request, and may give the caller quotas of its own.
//
// A Lookup is safe for concurrent use, and its rows may be replaced while requests are evaluated.
type Lookup struct {
	// Table is the name of the control plane's table that has the rows. It may be empty if the rows
	// come from a file.
	Table string

	policy      *Policy
	by          attribute
	denyUnknown bool
	file        *fileRef
	// settings has the quota settings of each limit by name, as the base for a row's own quota.
	settings map[string]quotaSettings
	// rows can be replaced without a new version of the policy.
	rows atomic.Pointer[rows]
}

// rows is one compiled version of a lookup's rows. It is immutable once it is in use.
type rows struct {
	// digest is the hash of the CSV file. It saves parsing the same content twice, since both the
	// policy's loader and its file watcher read the file.
	digest [sha256.Size]byte
	// columns has the attribute that each column supplies.
	columns []attribute
	// byKey maps a key to its row's number. The row's cells start at that number times
	// len(columns).
	byKey map[string]int32
	cells []string
	// quotas has, for each limit that has a quota column, each row's own quota or nil.
	quotas map[string][]*Quota
	// smallestQuotas maps a limit's name to the smallest quota that any row gives it, leaving out
	// quotas of zero.
	smallestQuotas map[string]*Quota
	count          int
	// warnings has the warnings about the columns, and about the rows' own quotas.
	warnings []string

	// tableColumns names the columns of a control plane's table. It is nil for rows from a file.
	tableColumns []string
	// base is set if these rows are only a patch on top of base. A key in patched is then looked up
	// in these rows, and is absent if its row was removed. Any other key is looked up in base.
	base    *rows
	patched map[string]bool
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

// File returns the path of the CSV file with the rows. It returns "" if the rows come from a
// control plane, or if l is nil.
func (l *Lookup) File() string {
	if l == nil || l.file == nil {
		return ""
	}
	return l.file.path
}

// Len returns the number of rows in use.
func (l *Lookup) Len() int { return l.rows.Load().count }

// gives reports whether the rows in use have a column for the attribute. l may be nil.
func (l *Lookup) gives(a attribute) bool {
	return l != nil && slices.Contains(l.rows.Load().columns, a)
}

// find looks up the caller's row, and sets its columns as attributes of the request, in place of
// any that the request had. If there is no row and the lookup denies unknown callers, it sets
// e.UnknownCaller.
func (l *Lookup) find(e *Evaluation) {
	rows := l.rows.Load()
	key := e.request.values[l.by].text
	if fault := e.request.values[l.by].fault; fault != 0 {
		// The key could not be read from the body, so the values of the row's columns are unknown
		// too.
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

// Quotas returns the quotas that one of the limit's counters may be under: the limit's own, those
// of its overrides, and the smallest that a row of the lookup gives, leaving out rows that deny
// all.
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
