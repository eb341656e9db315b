package control

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/weirhq/weir/internal/base/authtoken"
	"github.com/weirhq/weir/internal/base/nodefile"
	"github.com/weirhq/weir/internal/control/access"
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/backup"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/tokens"
)

// This file has the Plane's methods for tokens, the audit log and backups.

// Authenticate returns the actor who holds a token's secret. If the secret is missing, wrong or
// revoked, it returns a *Refusal, with an actor that has no role but can be named in the audit log.
func (p *Plane) Authenticate(ctx context.Context, secret string) (Actor, error) {
	if secret == "" {
		return access.Anonymous, refusal.Unauthenticated.New("the call has no token").With(refusal.NoToken)
	}
	if authtoken.Matches(secret, p.options.RootToken) {
		return access.Root, nil
	}
	if err := p.Prepare(ctx); err != nil {
		return Actor{}, err
	}
	return tokens.Authenticate(ctx, p.db, secret)
}

// CreateToken stores a new token, and returns it with its secret, which cannot be read again. It
// may reuse the name of a revoked token, and the holder then counts as the same person.
func (p *Plane) CreateToken(ctx context.Context, actor Actor, name string, role Role) (Token, error) {
	if err := tokens.CheckNew(name, role); err != nil {
		return Token{}, err
	}
	return update(ctx, p, actor, func(tx *state.Tx) (Token, error) { return tokens.Create(tx, name, role) })
}

// RevokeToken revokes and returns the token with the given name, or with the digest that follows
// "sha256:" in name. Every control plane on the database refuses the token from its next call on.
func (p *Plane) RevokeToken(ctx context.Context, actor Actor, name string) (Token, error) {
	if name == access.Root.Name {
		const detail = "the node's own admin token is not in the database"
		return Token{}, refusal.Conflict.New(detail).With(refusal.RootToken)
	}
	return update(ctx, p, actor, func(tx *state.Tx) (Token, error) { return tokens.Revoke(tx, name) })
}

// Tokens returns every stored token, revoked or not, by name and without its secret.
func (p *Plane) Tokens(ctx context.Context) ([]Token, error) {
	return query(ctx, p, func(tx *state.Tx) ([]Token, error) { return tokens.All(tx), nil })
}

// Entries returns the entries of the audit log that a filter selects.
func (p *Plane) Entries(ctx context.Context, f Filter) (AuditPage, error) {
	return query(ctx, p, func(tx *state.Tx) (AuditPage, error) {
		return AuditPage{Entries: audit.List(tx.Tx, f), Head: tx.AuditHead}, nil
	})
}

// RefusedCall describes a call that a frontend did not carry out, in the frontend's own terms.
type RefusedCall struct {
	// Route is what was called, and Address is where the call came from.
	Route, Address string
	// Status and Why are the code and the message that the caller got.
	Status int
	Why    string
}

// Refused writes a refused call to the audit log, unless the actor has had too many refusals of
// late. It ignores a failure of the database, since the call stays refused either way.
func (p *Plane) Refused(ctx context.Context, actor Actor, call RefusedCall) {
	if !p.refusals.Allow(actor.Name, p.now()) {
		return
	}
	_ = p.change(ctx, actor, func(tx *state.Tx) error {
		tx.Audit("call_refused", db.StorableName(call.Route), audit.Details{
			"status":  call.Status,
			"why":     db.Storable(authtoken.Redact(call.Why), 500),
			"address": call.Address,
		})
		return nil
	})
}

// sumUpRefusals writes an audit entry for each actor, which counts the refused calls that got no
// entry of their own. It does so once audit.RefusalSpan has passed, or at once if early is true.
func (p *Plane) sumUpRefusals(ctx context.Context, early bool) {
	skipped, since := p.refusals.EndSpan(p.now(), early)
	for name, count := range skipped {
		// If this fails, only a count is lost.
		_ = p.change(ctx, Actor{Name: name}, func(tx *state.Tx) error {
			tx.Audit("calls_refused", "", audit.Details{"more": count, "since": since})
			return nil
		})
	}
}

// Backup writes the database to w as it is at one instant. Changes can go on meanwhile.
func (p *Plane) Backup(ctx context.Context, actor Actor, w io.Writer) error {
	err := p.change(ctx, actor, func(tx *state.Tx) error {
		tx.Audit("backup_taken", "", audit.Details{})
		return nil
	})
	if err != nil {
		return err
	}
	return p.read(ctx, func(tx *state.Tx) error { return backup.Write(tx.Tx, p.schema.Load(), w) })
}

// CheckBackup reads a backup to its end, and returns an error unless it is whole and unaltered.
func CheckBackup(r io.Reader) error {
	_, err := backup.Check(r)
	return err
}

// Restore fills the database that options name from a backup. No control plane may have used that
// database. It stores all of the backup or none. It revokes the tokens named in revoke within the
// same transaction, so that they are never valid in the new database.
func Restore(ctx context.Context, options Options, file io.ReadSeeker, revoke ...string) (Restored, error) {
	schema, err := backup.Check(file)
	if err == nil {
		_, err = file.Seek(0, io.SeekStart)
	}
	if err != nil {
		return Restored{}, fmt.Errorf("the backup cannot be used: %w", err)
	}
	database, err := db.Open(options.Database, options.DataDir)
	if err != nil {
		return Restored{}, err
	}
	if database.IsSQLite() {
		unlock, err := nodefile.Dir(options.DataDir).Lock()
		if err != nil {
			return Restored{}, errors.Join(err, database.Close())
		}
		defer func() { _ = unlock() }() // The lock ends with the process in any case.
	}
	defer database.Close()
	return backup.Restore(ctx, database, file, schema, revoke)
}
