package control

import (
	"context"
	"slices"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/limit/policy"
)

func (p *Plane) refuseInFileMode() error {
	if p.options.File != "" {
		return conflict(
			"this node runs with --policy, so %s is the source of truth: change that file, or start the node without --policy",
			p.options.File,
		)
	}
	return nil
}

// changePolicy is change, unless a file is the source of truth, here or for another control plane on the database.
func (p *Plane) changePolicy(ctx context.Context, actor Actor, do func(*tx) error) error {
	if err := p.refuseInFileMode(); err != nil {
		return err
	}
	return p.change(ctx, actor, func(t *tx) error {
		nodes := t.nodes()
		if i := slices.IndexFunc(
			nodes,
			func(n NodeStatus) bool { return n.HasFile && t.at.Sub(n.SeenAt) <= silentAfter },
		); i >= 0 &&
			t.fileRules() {
			return conflict(
				"%s runs with --policy on this database, so its file is the source of truth",
				policy.Printable(nodes[i].Name),
			)
		}
		return do(t)
	})
}

// fileRules is false if a node with a file has reported, but was not let take the database over.
func (t *tx) fileRules() bool { return t.Enforced == 0 || t.origin().isFile() }

// Recorded is what became of a load of the policy file.
type Recorded struct {
	Version int64
	// RowsRefused is why following nodes do not get the lookup's rows, or nil.
	RowsRefused error
}

// RecordFile makes the file's content the enforced version, unless it already is. The rows of
// its lookup's file go in the same change, so that no following node has the one without the other.
// It returns a Refusal if the file may not take the database over.
func (p *Plane) RecordFile(ctx context.Context, d policy.Document, csv []byte) (done Recorded, err error) {
	cutBaseMark(&d)
	compiled, err := compile(&d)
	if err != nil {
		return done, err
	}
	var rows []policy.Row
	hasRows := compiled.Lookup.File() != ""
	if hasRows && len(csv) > MaxImportSize {
		done.RowsRefused = invalid("the file is larger than 64 MiB")
	} else if hasRows {
		rows, done.RowsRefused = parseRows(compiled.Lookup, csv)
	}
	err = p.change(ctx, fromFile, func(t *tx) error {
		if err := t.checkTakeover(); err != nil {
			return err
		}
		if hasRows && done.RowsRefused == nil {
			_, done.RowsRefused = t.importRows(fleet.FileTable, rows, Import{CSV: csv, Replace: true})
		}
		own := p.ownOrigin()
		done.Version = t.publish(Proposal{Document: d, Reason: own.Reason}, compiled)
		if t.origin() != own {
			// The file's content was enforced already, so no new version shows where the policy comes from.
			t.audit("policy_file_adopted", versionSubject(done.Version), details{"reason": own.Reason})
		}
		if lacks := map[bool]int64{true: done.Version}[done.RowsRefused != nil]; lacks != t.LacksRows {
			t.LacksRows = lacks
			t.released()
		}
		return nil
	})
	if err != nil && p.db.file != "" && !hasRows {
		// On a disk that takes no writes, a file that has not changed keeps its number.
		if number := p.recordedAs(ctx, d); number != 0 {
			return Recorded{Version: number}, nil
		}
	}
	return done, err
}

// recordedAs is the enforced version if that is this document from this file, and else 0.
func (p *Plane) recordedAs(ctx context.Context, d policy.Document) (number int64) {
	_ = p.read(ctx, func(t *tx) error { // after a failure the number is 0
		if t.origin() == p.ownOrigin() {
			t.get(
				`SELECT number FROM versions WHERE number = $1 AND digest = $2`,
				with(t.Enforced, digestOf(d)),
				&number,
			)
		}
		return nil
	})
	return number
}
