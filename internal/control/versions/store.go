package versions

import (
	"cmp"
	"math"
	"slices"

	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/review"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Store reads and adds versions within one transaction. It is not safe for concurrent use.
type Store struct {
	tx    *state.Tx
	cache *Cache
}

// NewStore returns a Store that works in tx, and keeps compiled policies in cache.
func NewStore(tx *state.Tx, cache *Cache) Store { return Store{tx, cache} }

// list returns versions without their documents. The text where is the SQL that follows WHERE.
func (s Store) list(where string, args ...any) []Version {
	const query = `SELECT number, base, author, owner, reason, created_at, effective_at, digest,
		changes, review, past, acknowledged FROM versions JOIN standings ON version = number WHERE `
	all := db.List(s.tx.Tx, query+where, args, func(v *Version) []any {
		return []any{
			&v.Number, &v.Base, &v.Author, &v.Owner, &v.Reason, db.Time(&v.CreatedAt), db.Time(&v.EffectiveAt),
			&v.Digest, db.JSON(&v.Changes), db.JSON(&v.Review), &v.State, db.JSON(&v.Acknowledged),
		}
	})
	for i := range all {
		v := &all[i]
		if r := s.tx.Rollout; r != nil && r.Version == v.Number {
			v.Rollout = r
		}
		v.State = stateOf(v, v.State, s.tx.Enforced)
	}
	return all
}

// stateOf works out a version's state. The stored column past is Superseded, RolledBack or empty.
func stateOf(v *Version, past string, enforced int64) string {
	switch {
	case v.Number == enforced:
		return Enforced
	case v.Rollout != nil:
		return string(v.Rollout.Stage)
	case v.Review != nil && v.Review.Verdict == review.Rejected:
		return Rejected
	case past != "":
		return past
	case v.Base != enforced:
		return Outdated
	case v.Review != nil:
		return Approved
	}
	return Proposed
}

func notFound(number int64) error { return refusal.NotFound.New("there is no version %d", number) }

// Get returns a version without its document, or a refusal if there is no such version.
func (s Store) Get(number int64) (Version, error) {
	if found := s.list(`number = $1`, number); len(found) == 1 {
		return found[0], nil
	}
	return Version{}, notFound(number)
}

// Show returns a version with its document, and with what promoting it would change. The number 0
// means the enforced version.
func (s Store) Show(number int64) (Version, error) {
	v, err := s.Get(cmp.Or(number, s.tx.Enforced))
	v.Document = new(s.Document(v.Number))
	s.PreviewPromotion(&v)
	return v, err
}

// History returns up to most versions with numbers below before, newest first. If before is 0, it
// starts with the latest version.
func (s Store) History(before int64, most int) []Version {
	return s.list(`number < $1 ORDER BY number DESC LIMIT $2`, cmp.Or(before, math.MaxInt64), most)
}

// Open returns the latest versions that await review or promotion, newest first.
func (s Store) Open() []Version {
	successors := s.list(`base = $1 ORDER BY number DESC LIMIT 20`, s.tx.Enforced)
	return slices.DeleteFunc(successors, func(v Version) bool { return v.State != Proposed && v.State != Approved })
}

// Rivals returns the latest few versions that are based on the enforced version, other than the
// version with the given number.
func (s Store) Rivals(number int64) []Version {
	return s.list(`base = $1 AND number <> $2 ORDER BY number DESC LIMIT 3`, s.tx.Enforced, number)
}

// EnforcedAndSuccessors returns the enforced version, and then the latest versions based on it.
func (s Store) EnforcedAndSuccessors() []Version {
	const where = `number = $1 OR base = $1 ORDER BY CASE WHEN number = $1 THEN 0 ELSE 1 END, number DESC LIMIT 20`
	return s.list(where, s.tx.Enforced)
}

// Document returns a version's document, or the zero document if there is no such version.
func (s Store) Document(number int64) (d policy.Document) {
	s.tx.Get(`SELECT document FROM versions WHERE number = $1`, []any{number}, db.JSON(&d))
	return d
}

// IsEnforced reports whether d is the document of the enforced version, by comparing digests.
func (s Store) IsEnforced(d policy.Document) bool {
	return s.tx.Exists(`SELECT 1 FROM versions WHERE number = $1 AND digest = $2`, s.tx.Enforced, digestOf(d))
}

// Policy returns a version's compiled policy, or a refusal if the version is missing or does not
// compile. The policy is shared with other transactions, so its lookup must not be given rows.
func (s Store) Policy(number int64) (*policy.Policy, error) {
	var digest string
	if !s.tx.Get(`SELECT digest FROM versions WHERE number = $1`, []any{number}, &digest) {
		return nil, notFound(number)
	}
	if p := s.cache.get(digest); p != nil {
		return p, nil
	}
	p, err := s.Document(number).Compile(policy.Extras{})
	if err != nil {
		return nil, refusal.Conflict.New("this control plane cannot read version %d: %.500s", number, err)
	}
	s.cache.put(digest, p)
	return p, nil
}

// EnforcedAnd returns the policies of the enforced version and of one other, as Policy does.
func (s Store) EnforcedAnd(number int64) (enforced, other *policy.Policy, err error) {
	enforced, err = s.Policy(s.tx.Enforced)
	if err == nil {
		other, err = s.Policy(number)
	}
	return enforced, other, err
}
