package control

import (
	"cmp"
	"context"
	"encoding/hex"
	"encoding/json"
	"maps"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
)

const maxSecretSize = 64

// takeIssuers refuses none, since the node would send it for ever.
func (t *tx) takeIssuers(issuers []fleet.Issuer) {
	for _, i := range issuers {
		if len(i.Secret) <= maxSecretSize {
			t.exec(`INSERT INTO issuers (number, secret, seen_at, issuer) VALUES ($1, $2, $3, $4)
				ON CONFLICT (number, secret) DO UPDATE SET seen_at = excluded.seen_at, issuer = excluded.issuer`,
				int64(i.Number), hex.EncodeToString(i.Secret), asTime{&t.at}, asJSON{i})
		}
	}
}

// reading is all that a stamped ID says, with the help of the database.
type reading struct {
	*engine.IDReader
	issuer  fleet.Issuer
	version int64
	// limit is empty if none decided.
	limit string
}

// readStamp returns nil for a plain ID, and for one whose node, version or limit is unknown here.
func (t *tx) readStamp(id engine.ID) *reading {
	if !id.Stamp.IsPresent {
		return nil
	}
	r := &reading{}
	// Of two runs with one number, it is the one that was first to end after the denial, or else the last before it.
	if !t.get(
		`SELECT issuer FROM issuers WHERE number = $1 ORDER BY CASE WHEN seen_at >= $2 THEN 0 ELSE 1 END, abs(seen_at - $2) LIMIT 1`,
		with(int64(id.Node), id.Instant().Add(-clockSlack).UnixMicro()),
		asJSON{&r.issuer},
	) {
		return nil
	}
	var p *policy.Policy
	if id.Stamp.Version != 0 {
		var err error
		r.version = t.stampedVersion(id)
		p, err = t.policy(r.version)
		if err != nil {
			return nil
		}
	}
	r.IDReader = r.issuer.Reader(r.version, p)
	var ok bool
	r.limit, ok = r.Limit(id)
	if !ok {
		return nil
	}
	return r
}

// stampedVersion is the latest that fits the stamp, had been proposed by then, and may have answered a request.
// It is 0 if there is none.
func (t *tx) stampedVersion(id engine.ID) (number int64) {
	const fitting = `FROM versions JOIN standings ON version = number WHERE (number - 1) % $1 + 1 = $2 AND (past <> '' OR review <> 'null' OR number IN ($3, $4))`
	args := with(engine.VersionCycle, int64(id.Stamp.Version), t.Enforced, cmp.Or(t.Rollout, &fleet.Rollout{}).Version)
	t.get(
		`SELECT coalesce(max(number), 0) `+fitting+` AND created_at <= $5`,
		append(args, id.Instant().Add(clockSlack).UnixMicro()),
		&number,
	)
	// The store's clock, which an ID has, may be far behind. But after a restore, the number may have been given anew.
	if number == 0 &&
		!t.get(`SELECT 1 FROM audit WHERE action = 'backup_restored' AND at > $1`, with(id.Time), new(int)) {
		t.get(`SELECT coalesce(min(number), 0) `+fitting, args, &number)
	}
	return number
}

// fromStamp explains a denial that has no record.
func (t *tx) fromStamp(id engine.ID, r *reading) Explained {
	x := Explained{FromID: true}
	x.Explanation = engine.Explanation{
		Time:          id.Instant(),
		ID:            id,
		Node:          r.issuer.Node,
		Region:        r.issuer.Region,
		PolicyVersion: r.version,
		Canary:        t.canaryAt(id),
		Reason:        id.Stamp.Reason(),
		Degraded:      id.Stamp.Degraded,
		Limit:         r.limit,
		Limits:        []engine.Verdict{},
		Attributes:    map[string]string{},
	}
	if p := t.policyOf(&x); p != nil {
		if l := p.Named(x.Limit); l != nil {
			x.KeyedBy = p.Per(l)
			if len(x.KeyedBy) == 0 {
				x.Key = p.DescribeKey(l, nil)
			}
		} else if x.Reason == engine.UnknownCaller && p.Lookup != nil {
			x.KeyedBy = []string{p.Lookup.By()}
		}
	}
	return x
}

// canaryAt is the version that was in canary at the time of a denial, or 0.
func (t *tx) canaryAt(id engine.ID) (number int64) {
	var subject, text string
	t.get(
		`SELECT subject, details FROM audit WHERE at <= $1 AND action IN ('version_promoted', 'version_enforced', 'rollout_ended') ORDER BY seq DESC LIMIT 1`,
		with(id.Time),
		&subject,
		&text,
	)
	var d struct{ To fleet.Stage }
	if json.Unmarshal([]byte(text), &d) != nil || d.To != fleet.Canary {
		return 0
	}
	return versionOfSubject(subject)
}

// policyOf is the one that gave a denial, or nil. The enforced one stands in for version 0, which is not stored.
func (t *tx) policyOf(x *Explained) *policy.Policy {
	p, _ := t.policy(cmp.Or(x.PolicyVersion, t.Enforced))
	return p
}

// Guess is the attributes that an operator believes a denied request had.
type Guess struct {
	Attributes map[string]string `json:"attributes"`
}

// Confirmation says whether a guess gives a denial's key.
type Confirmation struct {
	// Key is the one that the guess gives.
	Key     string `json:"key"`
	Matches bool   `json:"matches"`
}

// Confirm is Explain, and also says whether the denial was for the key that those attributes give.
func (p *Plane) Confirm(ctx context.Context, id engine.ID, g Guess) (x Explained, err error) {
	if len(g.Attributes) == 0 {
		return x, invalid("name the attributes that the limit counts by")
	}
	x, err = p.Explain(ctx, id)
	if err != nil {
		return x, err
	}
	err = p.read(ctx, func(t *tx) error { return t.confirm(&x, g) })
	return x, err
}

// Confirmed is Explain, but refuses any attributes that do not give the denial's key.
func (p *Plane) Confirmed(ctx context.Context, id engine.ID, attributes map[string]string) (Explained, error) {
	if len(attributes) == 0 {
		return p.Explain(ctx, id)
	}
	x, err := p.Confirm(ctx, id, Guess{attributes})
	if err == nil && !x.Confirmation.Matches {
		err = conflict("that denial was not for %.200s", x.Confirmation.Key)
	}
	return x, err
}

func (t *tx) confirm(x *Explained, g Guess) error {
	p := t.policyOf(x)
	if p == nil {
		return conflict("this control plane cannot read version %d, which gave that denial", x.PolicyVersion)
	}
	attributes := t.completed(p, g, x.Region)
	var key []byte
	var described, recorded string
	switch l := p.Named(x.Limit); {
	case l != nil:
		applied, err := p.Suppose(l, attributes)
		if err != nil {
			return invalid("%v", err)
		}
		key = applied.Key
		described = p.DescribeKey(l, key)
		recorded = x.Key
	case x.Reason == engine.UnknownCaller && p.Lookup != nil:
		by := p.Lookup.By()
		key = []byte(p.Spell(by, attributes[by]))
		described = by + "=" + policy.Printable(string(key))
		recorded = by + "=" + policy.Printable(x.Attributes[by])
	default:
		return conflict("that request was denied as %s, which has no key to confirm", x.Reason)
	}
	x.Confirmation = &Confirmation{Key: described, Matches: described == recorded}
	if !x.FromID {
		return nil
	}
	if r := t.readStamp(x.ID); r != nil && len(x.KeyedBy) > 0 {
		x.Confirmation.Matches = r.Confirms(x.ID, key)
	}
	if !x.Confirmation.Matches {
		return nil
	}
	// Only what is confirmed is repeated, since any other attribute could be wrong, or a secret.
	x.Key = described
	for _, name := range x.KeyedBy {
		if value := p.Spell(name, attributes[name]); value != "" {
			x.Attributes[name] = value
		}
	}
	return nil
}

// completed adds to a guess what a node would have: its region, and the cells of the caller's row.
func (t *tx) completed(p *policy.Policy, g Guess, region string) map[string]string {
	attributes := map[string]string{}
	if l := p.Lookup; l != nil && g.Attributes[l.By()] != "" {
		for column, text := range t.cells(tableOf(l), storable(l.Key(g.Attributes[l.By()]), policy.MaxValueSize)) {
			if name := l.ColumnName(column); p.Reads(name) {
				attributes[name] = text
			}
		}
	}
	// The row may have changed since, so what the operator names comes first.
	maps.Copy(attributes, g.Attributes)
	if region != "" {
		attributes["region"] = region
	}
	return attributes
}
