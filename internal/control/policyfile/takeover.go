package policyfile

import (
	"slices"

	"github.com/weirhq/weir/internal/control/access"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/nodes"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/limit/policy"
)

// origin says who made the last change to the policy, a person or a file. It is empty while the
// database has only the starter policy.
type origin struct {
	actor string
	// Reason names the file, if a file made the change.
	Reason string `json:"reason"`
}

func (o origin) isFile() bool { return o.actor == access.File.Name }

// lastOrigin reads the audit log backwards, as far as the last change to the policy.
func lastOrigin(tx *state.Tx) (o origin) {
	const query = `SELECT actor, details FROM audit
		WHERE action IN ('version_proposed', 'version_promoted', 'version_rolled_back', 'policy_file_adopted')
		AND actor <> $1 ORDER BY seq DESC LIMIT 1`
	tx.Get(query, []any{access.System.Name}, &o.actor, db.JSON(&o))
	return o
}

// origin returns the origin that the audit log shows for a policy that came from this file.
func (s Source) origin() origin {
	return origin{actor: access.File.Name, Reason: db.Storable("loaded from "+s.Path, refusal.MaxReasonSize)}
}

// CheckTakeover refuses to let the file replace a policy that people have worked on, or that other
// nodes get from this database, unless ReplaceVersion names the enforced version. It only reads.
func (s Source) CheckTakeover(tx *state.Tx) error {
	current := lastOrigin(tx)
	if tx.Enforced == 0 || current == s.origin() || s.ReplaceVersion == tx.Enforced {
		return nil
	}
	cause := "this database takes proposals"
	if current.actor == "" || current.isFile() {
		all := nodes.List(tx)
		i := slices.IndexFunc(all, s.isOtherNode)
		if i < 0 {
			return nil
		}
		cause = "node " + policy.Printable(all[i].Name) + " gets its policy from this database"
		if current.isFile() {
			cause += ", where it was " + policy.Printable(current.Reason)
		}
	}
	hint := refusal.Hint{Code: refusal.Takeover, Version: tx.Enforced, Name: s.Path, Cause: cause}
	return refusal.Conflict.New("%s, so %s may not replace version %d", cause, s.Path, tx.Enforced).WithHint(hint)
}

// isOtherNode reports whether n is neither this node nor one of its earlier runs.
func (s Source) isOtherNode(n nodes.Status) bool {
	hasOwnName := n.Name == s.NodeName
	if s.OnSQLite {
		return !hasOwnName && !n.HasFile // No other node with a policy file can report to SQLite.
	}
	return !hasOwnName || !n.HasFile
}

// CheckNoOwnFile refuses a change to the policy if this control plane has a policy file.
func (s Source) CheckNoOwnFile() error {
	if s.Path == "" {
		return nil
	}
	return refusal.Conflict.New("%s is the source of truth", s.Path).With(refusal.OwnPolicyFile)
}

// CheckNoOtherFile refuses a change to the policy while another control plane on the same database
// has a policy file, and is still reporting.
func CheckNoOtherFile(tx *state.Tx) error {
	all := nodes.List(tx)
	i := slices.IndexFunc(all, func(n nodes.Status) bool { return n.HasFile && !n.IsSilent(tx.Now) })
	if i < 0 {
		return nil
	}
	if tx.Enforced != 0 && !lastOrigin(tx).isFile() {
		return nil // That node's file was not allowed to take over the database.
	}
	name := policy.Printable(all[i].Name)
	hint := refusal.Hint{Code: refusal.OtherPolicyFile, Name: name}
	return refusal.Conflict.New("the policy file of %s is the source of truth", name).WithHint(hint)
}
