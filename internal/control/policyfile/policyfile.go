// Package policyfile has the rules for a control plane whose source of truth is a policy file, in
// place of proposals. policyfile.go records each load of the file as a version, and takeover.go
// decides whether a file or proposals may change a database's policy.
package policyfile

import (
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/rollout"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/tables"
	"github.com/weirhq/weir/internal/control/versions"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Source describes a control plane's policy file, and the node that reads it.
type Source struct {
	// Path is empty if the control plane takes proposals.
	Path     string
	NodeName string
	// ReplaceVersion, if it is the number of the enforced version, lets the file replace a policy
	// that came from proposals or from another file.
	ReplaceVersion int64
	// OnSQLite says that the database is a SQLite file, which no other control plane shares.
	OnSQLite bool
}

// Content is one load of the policy file, compiled and ready to be recorded.
type Content struct {
	document policy.Document
	compiled *policy.Policy
	// csv is the content of the lookup's file. It parses to rows, unless rowsRefused says why not.
	csv         []byte
	rows        []policy.Row
	rowsRefused error
}

// Parse compiles a policy file's document, and parses csv if the policy's lookup has a file. It
// returns a refusal if the document is not valid. A fault in csv shows later, in
// Recorded.RowsRefused.
func Parse(d policy.Document, csv []byte) (*Content, error) {
	versions.CutBaseMark(&d)
	compiled, err := versions.Compile(&d)
	if err != nil {
		return nil, err
	}
	c := &Content{document: d, compiled: compiled, csv: csv}
	if c.HasRows() && len(csv) > tables.MaxImportSize {
		c.rowsRefused = refusal.Invalid.New("the file is larger than 64 MiB")
	} else if c.HasRows() {
		c.rows, c.rowsRefused = tables.ParseRows(compiled.Lookup, csv)
	}
	return c, nil
}

// HasRows reports whether the policy's lookup takes its rows from a file.
func (c *Content) HasRows() bool { return c.compiled.Lookup.File() != "" }

// Recorded is the result of recording one load of the policy file.
type Recorded struct {
	// Version is the number of the policy version that has the file's content.
	Version int64
	// RowsRefused says why following nodes do not get the lookup's rows, or is nil if they do.
	RowsRefused error
}

// Record makes the content the enforced version, unless it already is. The lookup's rows go into
// the same transaction, so that no following node gets the version without its rows. Record returns
// a refusal if the file may not take over the database.
func (s Source) Record(tx *state.Tx, rollouts rollout.Manager, c *Content) (Recorded, error) {
	done := Recorded{RowsRefused: c.rowsRefused}
	if err := s.CheckTakeover(tx); err != nil {
		return done, err
	}
	if c.HasRows() && done.RowsRefused == nil {
		done.RowsRefused = tables.ReplaceFileRows(tx, c.rows, c.csv)
	}
	own := s.origin()
	done.Version = rollouts.Publish(versions.Proposal{Document: c.document, Reason: own.Reason}, c.compiled)
	if lastOrigin(tx) != own {
		// The content was enforced already, so there is no new version to show that the policy now
		// comes from this file. Audit that fact instead.
		tx.Audit("policy_file_adopted", versions.Subject(done.Version), audit.Details{"reason": own.Reason})
	}
	var lacksRows int64
	if done.RowsRefused != nil {
		lacksRows = done.Version
	}
	if lacksRows != tx.LacksRows {
		tx.LacksRows = lacksRows
		tx.Release()
	}
	return done, nil
}

// RecordedAs returns the number of the enforced version, if that is this content and came from this
// file. Otherwise it returns 0. It only reads.
func (s Source) RecordedAs(tx *state.Tx, stored versions.Store, c *Content) int64 {
	if lastOrigin(tx) == s.origin() && stored.IsEnforced(c.document) {
		return tx.Enforced
	}
	return 0
}
