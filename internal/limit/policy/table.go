package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/base/yamlfile"
)

// Row is one of a control plane's table. Its secrets are digests.
type Row struct {
	Key string `json:"key"`
	// Cells is by column, and has no empty one.
	Cells map[string]string `json:"cells"`
}

// By is the attribute that finds a row.
func (l *Lookup) By() string { return l.policy.attributes.names[l.by] }

// ParseRows checks a CSV file as SetRows does, and gives its rows in place of using them.
func (l *Lookup) ParseRows(content []byte) (all []Row, err error) {
	r := l.newReader()
	r.each = func(key string, cells []string) { all = append(all, r.storedRow(key, cells)) }
	err = r.read(content)
	return all, err
}

// CheckRow gives a row as it is stored, or says why the policy cannot use it.
func (l *Lookup) CheckRow(row Row) (checked Row, err error) {
	columns := slices.Sorted(maps.Keys(row.Cells))
	cells := []string{row.Key}
	for _, column := range columns {
		cells = append(cells, row.Cells[column])
	}
	r := l.newReader()
	if err := r.setHeader(append([]string{l.By()}, columns...), 0); err != nil {
		return row, err
	}
	if strings.TrimSpace(row.Key) == "" || slices.Equal(cells, r.header) {
		return row, fmt.Errorf("give the row's %s", l.By())
	}
	r.each = func(key string, cells []string) { checked = r.storedRow(key, cells) }
	err = r.add(cells, 1)
	return checked, err
}

// ColumnName is the spelling under which a column is stored.
func (l *Lookup) ColumnName(name string) string {
	name = strings.TrimSpace(name)
	if key, limit, isQuota := l.quotaColumn(name); isQuota && limit != nil {
		return key + ":" + limit.Name
	}
	if a := l.attributeColumn(name); a >= 0 {
		return l.policy.attributes.names[a]
	}
	return name
}

// storedRow keeps the columns that this policy does not read, since a later one may.
func (r *rowReader) storedRow(key string, cells []string) Row {
	if r.names == nil {
		for _, name := range r.header {
			r.names = append(r.names, r.ColumnName(name))
		}
	}
	row := Row{Key: key, Cells: map[string]string{}}
	for i, name := range r.names {
		if i != r.key && name != "" && cells[i] != "" {
			row.Cells[name] = cells[i]
			if r.policy.IsSecret(name) {
				row.Cells[name] = r.policy.Spell(name, cells[i])
			}
		}
	}
	return row
}

// quotaColumn reads a name such as rate:chat-user. limit is nil if there is none of that name.
func (l *Lookup) quotaColumn(name string) (key string, limit *Limit, isQuota bool) {
	key, limitName, isQuota := strings.Cut(name, ":")
	key = strings.ToLower(strings.TrimSpace(key))
	limitName = strings.TrimSpace(limitName)
	if !isQuota || !slices.Contains([]string{"rate", "burst", "concurrency"}, key) {
		return "", nil, false
	}
	for _, candidate := range l.policy.AllLimits() {
		if candidate.Name == limitName {
			return key, candidate, true
		}
		if strings.EqualFold(candidate.Name, limitName) {
			limit = cmp.Or(limit, candidate)
		}
	}
	return key, limit, true
}

func (l *Lookup) attributeColumn(name string) int {
	return slices.IndexFunc(l.policy.attributes.names, func(known string) bool { return sameColumn(known, name) })
}

func (l *Lookup) noSuchLimit(column string) error {
	_, limit, _ := strings.Cut(column, ":")
	suggestion := yamlfile.Suggest(strings.TrimSpace(limit), slices.Sorted(maps.Keys(l.settings)))
	return fmt.Errorf("names no limit; %s", suggestion)
}

// Key is the spelling under which a row's key is stored.
func (l *Lookup) Key(text string) string { return l.policy.Spell(l.By(), strings.TrimSpace(text)) }

// Spelling says how keys are stored. Rows that were stored under another cannot be found.
func (l *Lookup) Spelling() string {
	s := l.policy.attributes.spellings[l.by]
	return Printable(l.By()) + textIf(s.secret, " (secret)") + textIf(s.lowercase, " (lowercase)")
}

// Uses reports whether the policy makes anything of a column.
func (l *Lookup) Uses(column string) bool {
	_, _, isQuota := l.quotaColumn(column)
	return isQuota || l.attributeColumn(column) >= 0
}

// NeedsTable reports whether the lookup's rows come from a control plane.
func (p *Policy) NeedsTable() bool { return p.Lookup != nil && p.Lookup.file == nil }
