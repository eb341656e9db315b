package control

import (
	"context"

	"github.com/weirhq/weir/internal/control/exemptions"
	"github.com/weirhq/weir/internal/control/review"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/tables"
	"github.com/weirhq/weir/internal/limit/policy"
)

// This file has the Plane's methods for exemptions and for the rows of lookup tables, which both
// apply to individual callers.

// Exemptions returns the proposed and active exemptions, newest first. If ended is true, the latest
// exemptions that have ended follow.
func (p *Plane) Exemptions(ctx context.Context, ended bool) ([]Exemption, error) {
	return query(ctx, p, func(tx *state.Tx) ([]Exemption, error) { return exemptions.List(tx, ended), nil })
}

// Exempt stores and returns a new exemption, which lifts no limit until it is approved.
func (p *Plane) Exempt(ctx context.Context, actor Actor, request ExemptionRequest) (Exemption, error) {
	if err := request.Check(); err != nil {
		return Exemption{}, err
	}
	return update(ctx, p, actor, func(tx *state.Tx) (Exemption, error) {
		x, err := exemptions.Add(tx, p.versions(tx), request, p.options.MaxExemption)
		tx.Due = nextDue(tx) // An exemption expires even if it is never approved.
		return x, err
	})
}

// ApproveExemption makes a proposed exemption active, and returns it.
func (p *Plane) ApproveExemption(ctx context.Context, actor Actor, id int64, v Verdict) (Exemption, error) {
	return update(ctx, p, actor, func(tx *state.Tx) (Exemption, error) {
		return exemptions.Review(tx, id, review.Approved, v)
	})
}

// RejectExemption turns a proposed exemption down for good, and returns it.
func (p *Plane) RejectExemption(ctx context.Context, actor Actor, id int64, v Verdict) (Exemption, error) {
	return update(ctx, p, actor, func(tx *state.Tx) (Exemption, error) {
		return exemptions.Review(tx, id, review.Rejected, v)
	})
}

// RevokeExemption ends a proposed or active exemption at once, and returns it. It needs no
// approval.
func (p *Plane) RevokeExemption(ctx context.Context, actor Actor, id int64, v Verdict) (Exemption, error) {
	return update(ctx, p, actor, func(tx *state.Tx) (Exemption, error) { return exemptions.Revoke(tx, id, v.Reason) })
}

// Tables returns the tables that have rows, by name.
func (p *Plane) Tables(ctx context.Context) ([]Table, error) {
	return query(ctx, p, func(tx *state.Tx) ([]Table, error) { return tables.List(tx), nil })
}

// Rows returns up to most rows of a table, in the order of their stored keys, starting after a key.
func (p *Plane) Rows(ctx context.Context, table, after string, most int) ([]policy.Row, error) {
	return query(ctx, p, func(tx *state.Tx) ([]policy.Row, error) { return p.tables(tx).Rows(table, after, most) })
}

// Row returns the row for a key as a caller sends it, which for a secret is before hashing.
func (p *Plane) Row(ctx context.Context, table, key string) (policy.Row, error) {
	return query(ctx, p, func(tx *state.Tx) (policy.Row, error) { return p.tables(tx).Find(table, key) })
}

// EditTable sets and removes some rows of a table. It makes all of the edit, or none of it.
func (p *Plane) EditTable(ctx context.Context, actor Actor, table string, edit Edit) (Edited, error) {
	if err := edit.Check(); err != nil {
		return Edited{}, err
	}
	return update(ctx, p, actor, func(tx *state.Tx) (Edited, error) { return p.tables(tx).Edit(table, edit) })
}

// ImportTable stores the rows of a CSV file in a table. It stores all of the rows, or none.
func (p *Plane) ImportTable(ctx context.Context, actor Actor, table string, file Import) (Edited, error) {
	lookups, err := query(ctx, p, func(tx *state.Tx) ([]*policy.Lookup, error) { return p.tables(tx).Lookups(table) })
	if err != nil {
		return Edited{}, err
	}
	parsed, err := file.Parse(lookups)
	if err != nil {
		return Edited{}, err
	}
	return update(ctx, p, actor, func(tx *state.Tx) (Edited, error) { return p.tables(tx).Import(table, parsed) })
}
