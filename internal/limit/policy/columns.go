package policy

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

// subjectOf returns what a name stands for, without case, separators, a plural or a suffix such as
// id. For both tenant_id and "Tenant name", that is tenant.
func subjectOf(name string) string {
	subject := string(appendStem(nil, strings.TrimPrefix(strings.ToLower(name), "id_")))
	for _, suffix := range []string{"identifier", "uuid", "guid", "id", "name", "key", "code", "slug", "number"} {
		if rest, ok := strings.CutSuffix(subject, suffix); ok && rest != "" {
			return string(appendStem(nil, rest))
		}
	}
	return subject
}

// isMeantFor reports whether a column's name stands for the same thing as an attribute's name, or
// differs from it by one typing error.
func isMeantFor(column, attribute string) bool {
	// Typing errors are not looked for in shorter names, where one letter makes another word, as
	// with team and term.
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

// need pairs an attribute with a limit that depends on that attribute.
type need struct {
	limit     *Limit
	attribute string
}

// unsupplied returns, once each, the attributes that limits depend on and that neither the columns
// nor any source in the policy supplies.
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

// checkColumns returns an error if an unused column was clearly meant to supply an attribute that
// limits depend on and that nothing else supplies. Those limits would count all callers as one.
// Where such a mistake is only possible, it returns a warning.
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
			const format = "%s, and the column %.64q is not used; give a column that name, or %s"
			warnings = append(warnings, fmt.Sprintf(format, goesBy, unused[0], orDeclare))
		}
	}
	return warnings, nil
}

// columns returns the sorted names of the columns that any row has.
func (t Table) columns() []string {
	columns := map[string]bool{}
	for _, cells := range t {
		for column := range cells {
			columns[column] = true
		}
	}
	return slices.Sorted(maps.Keys(columns))
}

// CheckTable returns an error if the policy should not be proposed for use with the table: one of
// its columns was meant to supply an attribute that limits depend on, but has the wrong name.
func (l *Lookup) CheckTable(table Table) error {
	_, err := l.checkColumns(table.columns())
	return err
}

// Warnings returns the warnings about the columns and quotas of the rows in use.
func (l *Lookup) Warnings() []string { return l.rows.Load().warnings }

// WarningsOf returns the warnings that the given rows of a table would cause. It does not change
// the rows in use.
func (l *Lookup) WarningsOf(some []Row) []string {
	table := make(Table, len(some))
	for _, row := range some {
		table[row.Key] = row.Cells
	}
	built, _ := l.build(table, table.columns())
	return built.warnings
}
