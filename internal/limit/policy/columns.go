package policy

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

// subjectOf is what a name stands for, so that of tenant_id and of "Tenant name" is tenant.
func subjectOf(name string) string {
	subject := string(appendStem(nil, strings.TrimPrefix(strings.ToLower(name), "id_")))
	for _, suffix := range []string{"identifier", "uuid", "guid", "id", "name", "key", "code", "slug", "number"} {
		if rest, ok := strings.CutSuffix(subject, suffix); ok && rest != "" {
			return string(appendStem(nil, rest))
		}
	}
	return subject
}

// isMeantFor reports whether a column's name stands for the same thing as an attribute's,
// or is that name with one slip of the keyboard.
func isMeantFor(column, attribute string) bool {
	// Among shorter names, one letter makes another word, as with team and term.
	const shortestWithSlips = 6
	a := subjectOf(column)
	b := subjectOf(attribute)
	return a == b ||
		max(len(a), len(b)) >= shortestWithSlips && (levenshtein.ComputeDistance(a, b) == 1 || isTransposed(a, b))
}

// isTransposed reports whether swapping two neighbouring bytes of a gives b.
func isTransposed(a, b string) bool {
	for i := 1; i < len(a); i++ {
		if a[:i-1]+a[i:i+1]+a[i-1:i]+a[i+1:] == b {
			return true
		}
	}
	return false
}

// need is an attribute that a limit goes by.
type need struct {
	limit     *Limit
	attribute string
}

// unsupplied lists, once each, the attributes that limits go by and that neither these
// columns nor any source in the policy gives.
func (l *Lookup) unsupplied(columns []string) (needs []need) {
	p := l.policy
	seen := map[attribute]bool{l.by: true}
	for _, limit := range p.AllLimits() {
		for _, a := range slices.Concat(limit.dependsOn(), limit.sharedBy()) {
			if seen[a] || limit.match.capture(a) {
				continue
			}
			seen[a] = true
			name := p.attributes.names[a]
			isItsColumn := func(column string) bool { return sameColumn(column, name) }
			if !p.hasSource(name) && !slices.ContainsFunc(columns, isItsColumn) {
				needs = append(needs, need{limit, name})
			}
		}
	}
	return needs
}

// sharedBy lists the attributes that choose a guarantee or a reserve.
func (l *Limit) sharedBy() []attribute {
	if l.Sharing == nil {
		return nil
	}
	attributes := slices.Clone(l.Sharing.guaranteedBy)
	for _, r := range l.Sharing.reserves {
		for _, c := range r.match {
			attributes = append(attributes, c.attribute)
		}
	}
	return attributes
}

// hasSource reports whether the attribute is declared with a source, or is one that a
// frontend sets: the gateway's model and upstream, or Envoy's domain.
func (p *Policy) hasSource(name string) bool {
	return IsBuiltIn(name) || slices.Contains([]string{"model", "upstream", "domain"}, name) ||
		slices.Contains(p.fromCaller, name) || p.trustOfSource(name) != Unsourced
}

// checkColumns finds a column that was plainly meant to give an attribute which limits go
// by, and which nothing else gives. Those limits would count all callers as one. Where that
// is only possible, it warns.
func (l *Lookup) checkColumns(columns []string) (warnings []string, err error) {
	unused := slices.DeleteFunc(slices.Clone(columns), func(column string) bool {
		return column == "" || l.Uses(column)
	})
	isForEndUsers := l.policy.trustOfSource(l.By()) != Unsourced
	for _, n := range l.unsupplied(columns) {
		isMeant := func(column string) bool { return isMeantFor(column, n.attribute) }
		goesBy := fmt.Sprintf("limit %q goes by %q, which no column or source gives", n.limit.Name, n.attribute)
		orDeclare := fmt.Sprintf("if callers send it, declare attributes: {%s: {from: caller}}", Printable(n.attribute))
		if i := slices.IndexFunc(unused, isMeant); i >= 0 {
			return nil, fmt.Errorf(
				"column %.64q is not used, and %s; rename the column to %s, or %s",
				unused[i],
				goesBy,
				Printable(n.attribute),
				orDeclare,
			)
		}
		if i := slices.IndexFunc(columns, isMeant); i >= 0 {
			warnings = append(warnings, fmt.Sprintf("%s; did you mean %.64q? Or %s", goesBy, columns[i], orDeclare))
		} else if isForEndUsers && len(unused) > 0 {
			const format = "%s, and the column %.64q is not used; name a column so, or %s"
			warnings = append(warnings, fmt.Sprintf(format, goesBy, unused[0], orDeclare))
		}
	}
	return warnings, nil
}

func (t Table) columns() []string {
	columns := map[string]bool{}
	for _, cells := range t {
		for column := range cells {
			columns[column] = true
		}
	}
	return slices.Sorted(maps.Keys(columns))
}

// CheckTable says why a version should not be proposed over a table's rows: one of their
// columns was meant to give an attribute that its limits go by, and does not.
func (l *Lookup) CheckTable(table Table) error {
	_, err := l.checkColumns(table.columns())
	return err
}

// Warnings lists the doubts about the rows that are in use.
func (l *Lookup) Warnings() []string { return l.rows.Load().warnings }

// WarningsOf lists the doubts about some rows of a table, without using them.
func (l *Lookup) WarningsOf(some []Row) []string {
	table := make(Table, len(some))
	for _, row := range some {
		table[row.Key] = row.Cells
	}
	built, _ := l.build(table, table.columns())
	return built.warnings
}
