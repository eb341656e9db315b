package follow

import (
	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/policy"
)

// updateRows brings the lookups of the running policies up to date with the saved tables. If
// isWhole is false, it patches only the changed keys, which are listed by table.
func (f *Follower) updateRows(isWhole bool, changed map[string][]string) {
	for _, p := range f.policy.Engine.Plan().Policies() {
		if !f.usesFleetRows(p) {
			continue
		}
		table := tableOf(p.Lookup)
		if isWhole {
			f.fillRows(p)
		} else if changed[table] != nil {
			f.warnAboutRows(p.Lookup.PatchTable(f.saved.Tables[table], changed[table]))
		}
	}
}

// tableOf returns the name of the control plane's table that holds the lookup's rows.
func tableOf(l *policy.Lookup) string {
	if l.File() != "" {
		return fleet.FileTable
	}
	return l.Table
}

// usesFleetRows reports whether p has a lookup whose rows come from the control plane, and not from
// the node's own file.
func (f *Follower) usesFleetRows(p *policy.Policy) bool {
	return p.Lookup != nil && (!f.HasFile || p.Lookup.File() == "")
}

// fillRows loads the saved table into p's lookup, if its rows come from the control plane.
func (f *Follower) fillRows(p *policy.Policy) {
	if f.usesFleetRows(p) {
		f.warnAboutRows(p.Lookup.SetTable(f.saved.Tables[tableOf(p.Lookup)]))
	}
}

func (f *Follower) warnAboutRows(faults []string) {
	for _, fault := range faults {
		f.Events.Warning(event.PolicyWarning)("a part of the lookup's table is ignored: " + fault)
	}
}
