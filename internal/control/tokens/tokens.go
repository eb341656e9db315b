// Package tokens stores the named tokens with which people and nodes call the control plane. The
// database has only the digest of each secret.
package tokens

import (
	"context"
	"database/sql"
	"errors"
	"regexp"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/base/authtoken"
	"github.com/weirhq/weir/internal/control/access"
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/state"
)

// Token is a named token.
type Token struct {
	Name      string      `json:"name"`
	Role      access.Role `json:"role"`
	CreatedBy string      `json:"created_by,omitempty"`
	CreatedAt time.Time   `json:"created_at,omitzero"`
	// RevokedAt is zero while the token is valid.
	RevokedAt time.Time `json:"revoked_at,omitzero"`
	// Secret is set only in the Token that Create returns.
	Secret string `json:"token,omitempty"`
}

// Authenticate returns the holder of a stored token. If the secret is wrong or revoked, it returns
// a refusal, with an actor that has no role but can be named in the audit log.
func Authenticate(ctx context.Context, database *db.DB, secret string) (access.Actor, error) {
	const query = `SELECT name, role, revoked_at FROM tokens WHERE digest = $1`
	var actor access.Actor
	var revokedAt time.Time
	row := database.QueryRowContext(ctx, query, authtoken.Digest(secret))
	err := row.Scan(&actor.Name, &actor.Role, db.Time(&revokedAt))
	if errors.Is(err, sql.ErrNoRows) {
		return access.Anonymous, refusal.Unauthenticated.New("the token is wrong")
	}
	if !revokedAt.IsZero() {
		return access.Actor{Name: actor.Name}, refusal.Unauthenticated.New("the token was revoked")
	}
	return actor, err
}

// list returns stored tokens. The text where is the SQL that follows WHERE.
func list(tx *state.Tx, where string, args ...any) []Token {
	const query = `SELECT name, role, created_by, created_at, revoked_at FROM tokens WHERE `
	return db.List(tx.Tx, query+where, args, func(t *Token) []any {
		return []any{&t.Name, &t.Role, &t.CreatedBy, db.Time(&t.CreatedAt), db.Time(&t.RevokedAt)}
	})
}

// All returns every token, revoked or not, by name.
func All(tx *state.Tx) []Token { return list(tx, `1 = 1 ORDER BY name, created_at`) }

// Valid returns the tokens that are not revoked, by name.
func Valid(tx *state.Tx) []Token { return list(tx, `revoked_at = 0 ORDER BY name`) }

var namePattern = regexp.MustCompile(`^[\pL\pN][\pL\pN_.@+-]{0,63}$`)

// CheckNew refuses a name or a role that no token may have. It needs no database.
func CheckNew(name string, role access.Role) error {
	switch {
	case !namePattern.MatchString(name) || authtoken.ContainsGenerated(name):
		const format = "%.64q cannot be a token's name; use up to 64 letters, digits or any of . _ - @ +"
		return refusal.Invalid.New(format, name)
	case name == access.Root.Name:
		return refusal.Conflict.New("the name %s is that of the node's own admin token; choose another", name)
	case !slices.Contains(access.Roles(), role):
		return refusal.Invalid.New("the role must be one of %v", access.Roles())
	}
	return nil
}

// Create stores a token whose name and role have passed CheckNew, and returns it with its secret.
// It refuses the name of a valid token.
func Create(tx *state.Tx, name string, role access.Role) (Token, error) {
	if len(list(tx, `name = $1 AND revoked_at = 0`, name)) > 0 {
		return Token{}, refusal.Conflict.New("there is a token named %s; revoke it first", name)
	}
	token := Token{Name: name, Role: role, CreatedBy: tx.Actor.Name, CreatedAt: tx.Now, Secret: authtoken.New()}
	const insert = `INSERT INTO tokens (digest, name, role, created_by, created_at, revoked_at)
		VALUES ($1, $2, $3, $4, $5, 0)`
	tx.Exec(insert, authtoken.Digest(token.Secret), name, string(role), tx.Actor.Name, db.Time(&tx.Now))
	tx.Audit("token_created", "token "+name, audit.Details{"role": role})
	return token, nil
}

// Revoke revokes and returns the valid token with the given name, or with the digest that follows
// "sha256:" in name. It returns a refusal if there is no such token.
func Revoke(tx *state.Tx, name string) (Token, error) {
	found := list(tx, `(name = $1 OR 'sha256:' || digest = $1) AND revoked_at = 0`, db.StorableName(name))
	if len(found) == 0 {
		return Token{}, refusal.NotFound.New("there is no such token to revoke").With(refusal.NoSuchToken)
	}
	token := found[0]
	token.RevokedAt = tx.Now
	tx.Exec(`UPDATE tokens SET revoked_at = $1 WHERE name = $2 AND revoked_at = 0`, db.Time(&tx.Now), token.Name)
	tx.Audit("token_revoked", "token "+token.Name, audit.Details{"role": token.Role})
	return token, nil
}
