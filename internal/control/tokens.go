package control

import (
	"context"
	"database/sql"
	"errors"
	"net/http"
	"regexp"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/base/authtoken"
)

// Role says what a token may do.
type Role string

// Each of the first four may do all that the one before it may.
const (
	Viewer   Role = "viewer"
	Editor   Role = "editor"
	Approver Role = "approver"
	Admin    Role = "admin"
	// Node may only watch and report, which an admin may too.
	Node Role = "node"
)

// Roles lists them all.
func Roles() []Role { return []Role{Viewer, Editor, Approver, Admin, Node} }

// May reports whether the role may do what needs that one.
func (r Role) May(needed Role) bool {
	if r == Node || needed == Node {
		return r == needed || r == Admin
	}
	return slices.Index(Roles(), r) >= slices.Index(Roles(), needed)
}

// Actor is who makes a call.
type Actor struct {
	Name string
	Role Role
}

// No token can be given the names of these.
var (
	root      = Actor{"admin", Admin}
	system    = Actor{Name: "(weir)"}
	fromFile  = Actor{Name: "(file)"}
	anonymous = Actor{Name: "(anonymous)"}
)

// Token is a named one. Its secret is given once, when it is made.
type Token struct {
	Name      string    `json:"name"`
	Role      Role      `json:"role"`
	CreatedBy string    `json:"created_by,omitempty"`
	CreatedAt time.Time `json:"created_at,omitzero"`
	RevokedAt time.Time `json:"revoked_at,omitzero"`
	Secret    string    `json:"token,omitempty"`
}

// Authenticate gives an actor with no role along with a refusal.
func (p *Plane) Authenticate(ctx context.Context, secret string) (a Actor, err error) {
	if secret == "" {
		return anonymous, refusal(
			http.StatusUnauthorized,
			"send the token in the %s header (--token, or WEIR_TOKEN)",
			authtoken.Header,
		)
	}
	if authtoken.Matches(secret, p.options.RootToken) {
		return root, nil
	}
	var revokedAt time.Time
	err = p.Prepare(ctx)
	if err == nil {
		err = p.db.QueryRowContext(
			ctx,
			`SELECT name, role, revoked_at FROM tokens WHERE digest = $1`,
			authtoken.Digest(secret),
		).Scan(
			&a.Name,
			&a.Role,
			asTime{&revokedAt},
		)
	}
	if errors.Is(err, sql.ErrNoRows) {
		return anonymous, refusal(http.StatusUnauthorized, "the token is wrong")
	}
	if !revokedAt.IsZero() {
		return Actor{Name: a.Name}, refusal(http.StatusUnauthorized, "the token was revoked")
	}
	return a, err
}

var tokenNamePattern = regexp.MustCompile(`^[\pL\pN][\pL\pN_.@+-]{0,63}$`)

func (t *tx) tokens(where string, args ...any) []Token {
	return list(
		t,
		`SELECT name, role, created_by, created_at, revoked_at FROM tokens WHERE `+where,
		args,
		func(k *Token) []any {
			return with(&k.Name, &k.Role, &k.CreatedBy, asTime{&k.CreatedAt}, asTime{&k.RevokedAt})
		},
	)
}

// CreateToken may reuse a revoked token's name, which is then the same person.
func (p *Plane) CreateToken(ctx context.Context, actor Actor, name string, role Role) (k Token, err error) {
	switch {
	case !tokenNamePattern.MatchString(name) || authtoken.IsMade(name):
		return k, invalid("%.64q cannot be a token's name; use up to 64 letters, digits or any of . _ - @ +", name)
	case name == root.Name:
		return k, conflict("the name %s is that of the node's own admin token; choose another", name)
	case !slices.Contains(Roles(), role):
		return k, invalid("the role must be one of %v", Roles())
	}
	err = p.change(ctx, actor, func(t *tx) error {
		if len(t.tokens(`name = $1 AND revoked_at = 0`, name)) > 0 {
			return conflict("there is a token named %s; revoke it first", name)
		}
		k = Token{Name: name, Role: role, CreatedBy: actor.Name, CreatedAt: t.at, Secret: authtoken.New()}
		t.exec(
			`INSERT INTO tokens (digest, name, role, created_by, created_at, revoked_at) VALUES ($1, $2, $3, $4, $5, 0)`,
			authtoken.Digest(k.Secret),
			name,
			string(role),
			actor.Name,
			asTime{&t.at},
		)
		t.audit("token_created", "token "+name, details{"role": role})
		return nil
	})
	return k, err
}

// RevokeToken takes a name, or "sha256:" and a digest. It holds from the next call, on every control plane.
func (p *Plane) RevokeToken(ctx context.Context, actor Actor, name string) (k Token, err error) {
	if name == root.Name {
		return k, conflict(
			"the node's own admin token is not in the database; replace its file or WEIR_ADMIN_TOKEN, and restart the node",
		)
	}
	err = p.change(ctx, actor, func(t *tx) error {
		var found bool
		k, found = t.revoke(name)
		if !found {
			return refusal(http.StatusNotFound, "there is no such token to revoke; `weir token list` has their names")
		}
		return nil
	})
	return k, err
}

// revoke reports whether there was a valid token with that name or digest.
func (t *tx) revoke(name string) (Token, bool) {
	found := t.tokens(`(name = $1 OR 'sha256:' || digest = $1) AND revoked_at = 0`, storable(name, maxNameSize))
	if len(found) == 0 {
		return Token{}, false
	}
	k := found[0]
	k.RevokedAt = t.at
	t.exec(`UPDATE tokens SET revoked_at = $1 WHERE name = $2 AND revoked_at = 0`, asTime{&t.at}, k.Name)
	t.audit("token_revoked", "token "+k.Name, details{"role": k.Role})
	return k, true
}

// Tokens lists them all, revoked or not.
func (p *Plane) Tokens(ctx context.Context) (all []Token, err error) {
	err = p.read(ctx, func(t *tx) error {
		all = t.tokens(`1 = 1 ORDER BY name, created_at`)
		return nil
	})
	return all, err
}
