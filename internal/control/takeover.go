package control

import (
	"context"
	"database/sql"
	"errors"
	"os"
	"slices"

	"github.com/weirhq/weir/internal/limit/policy"
)

// origin is the last change to the policy that a person or a file made, as the audit log has it.
// It is empty while the database has only the starter policy.
type origin struct {
	actor string
	// Reason names the file, if the actor is one.
	Reason string `json:"reason"`
}

func (s origin) isFile() bool { return s.actor == fromFile.Name }

// origin reads the log backwards, so only as far as the last change to the policy.
func (t *tx) origin() (s origin) {
	t.get(`SELECT actor, details FROM audit
		WHERE action IN ('version_proposed', 'version_promoted', 'version_rolled_back', 'policy_file_adopted') AND actor <> $1
		ORDER BY seq DESC LIMIT 1`, with(system.Name), &s.actor, asJSON{&s})
	return s
}

// ownOrigin is what origin gives once this control plane has recorded its file.
func (p *Plane) ownOrigin() origin {
	return origin{actor: fromFile.Name, Reason: storable("loaded from "+p.options.File, maxReasonSize)}
}

// checkTakeover refuses to let the file replace a policy that people have worked on, or that other
// nodes get from elsewhere, unless the operator has named the version that it is to replace.
func (t *tx) checkTakeover() error {
	current := t.origin()
	if t.Enforced == 0 || current == t.ownOrigin() || t.options.ReplaceVersion == t.Enforced {
		return nil
	}
	why := "this database takes proposals"
	if current.actor == "" || current.isFile() {
		nodes := t.nodes()
		i := slices.IndexFunc(nodes, t.isOtherNode)
		if i < 0 {
			return nil
		}
		why = "node " + policy.Printable(nodes[i].Name) + " gets its policy from this database"
		if current.isFile() {
			why += ", where it was " + policy.Printable(current.Reason)
		}
	}
	return conflict(
		"%s, so --policy %s may not replace version %d; to try the file, give the node a data dir of its own and no --database; "+
			"to make it the whole fleet's policy, add --replace-version %[3]d",
		why,
		t.options.File,
		t.Enforced,
	)
}

// isOtherNode is false for this node, and for the rows that its earlier runs have left.
func (t *tx) isOtherNode(n NodeStatus) bool {
	hasOwnName := n.Name == t.options.NodeName
	if t.db.file != "" {
		return !hasOwnName && !n.HasFile // no other node with a file can report to SQLite
	}
	return !hasOwnName || !n.HasFile
}

// CheckTakeover returns the Refusal that RecordFile would, but writes nothing, not even a
// migration. It returns nil if the database cannot be read, since RecordFile checks again.
func (p *Plane) CheckTakeover(ctx context.Context) error {
	if _, err := os.Stat(p.db.file); p.db.file != "" && err != nil {
		return nil
	}
	t, err := p.begin(ctx, &sql.TxOptions{ReadOnly: true, Isolation: sql.LevelRepeatableRead})
	if err != nil {
		return nil
	}
	defer t.rollBack()
	t.get(`SELECT head FROM plane`, nil, asJSON{&t.head})
	if refused, ok := errors.AsType[*Refusal](t.end(t.checkTakeover())); ok {
		return refused
	}
	return nil
}
