package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/base/yamlfile"
)

// Row is one row of a control plane's table. Once stored, its secrets are digests.
type Row struct {
	Key string `json:"key"`
	// Cells has the row's non-empty cells, by column.
	Cells map[string]string `json:"cells"`
}

// By returns the name of the attribute whose value is a row's key.
func (l *Lookup) By() string { return l.policy.attributes.names[l.by] }

// ParseRows checks a CSV file as SetRows does, and returns its rows as a control plane stores them.
// It does not change the rows in use.
func (l *Lookup) ParseRows(content []byte) (all []Row, err error) {
	r := l.newReader()
	r.each = func(key string, cells []string) { all = append(all, r.storedRow(key, cells)) }
	err = r.read(content)
	return all, err
}

// CheckRow returns the row as a control plane stores it, or an error if the policy cannot use it.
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

// ColumnName returns the name under which a column is stored. That is the policy's own spelling if
// the column is an attribute or a quota.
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

// storedRow returns a row as a control plane stores it. It keeps the columns that this policy does
// not read, since a later policy may.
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
				row.Cells[name] = r.policy.Normalize(name, cells[i])
			}
		}
	}
	return row
}

// quotaColumn parses a column's name such as rate:chat-user. isQuota is false for a name of another
// form, and limit is nil if the policy has no limit of that name.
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

// attributeColumn returns the number of the attribute that a column supplies, or -1 if there is
// none.
func (l *Lookup) attributeColumn(name string) int {
	return slices.IndexFunc(l.policy.attributes.names, func(known string) bool { return sameColumn(known, name) })
}

func (l *Lookup) noSuchLimit(column string) error {
	_, limit, _ := strings.Cut(column, ":")
	suggestion := yamlfile.Suggest(strings.TrimSpace(limit), slices.Sorted(maps.Keys(l.settings)))
	return fmt.Errorf("names no limit; %s", suggestion)
}

// Key returns a row's key in the normalised form in which it is stored.
func (l *Lookup) Key(text string) string { return l.policy.Normalize(l.By(), strings.TrimSpace(text)) }

// KeyFormat describes how keys are normalised, such as "api_key (secret)". Rows that were stored
// under a different format cannot be found.
func (l *Lookup) KeyFormat() string {
	s := l.policy.attributes.spellings[l.by]
	return Printable(l.By()) + textIf(s.secret, " (secret)") + textIf(s.lowercase, " (lowercase)")
}

// Uses reports whether the column is a quota, or an attribute that the policy reads.
func (l *Lookup) Uses(column string) bool {
	_, _, isQuota := l.quotaColumn(column)
	return isQuota || l.attributeColumn(column) >= 0
}

// NeedsTable reports whether the lookup's rows come from a control plane.
func (p *Policy) NeedsTable() bool { return p.Lookup != nil && p.Lookup.file == nil }
