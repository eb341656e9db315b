package denials

import (
	"cmp"
	"encoding/hex"
	"encoding/json"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/nodes"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/versions"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
)

// maxSecretSize bounds the secret with which a node encodes its denial IDs, in bytes.
const maxSecretSize = 64

// RecordIssuers stores, for each run of a node, the secret that decodes the run's denial IDs. It
// skips a secret that is too long without failing, since a node would resend a refused report for
// ever.
func RecordIssuers(tx *state.Tx, issuers []fleet.Issuer) {
	const upsert = `INSERT INTO issuers (number, secret, seen_at, issuer) VALUES ($1, $2, $3, $4)
		ON CONFLICT (number, secret) DO UPDATE SET seen_at = excluded.seen_at, issuer = excluded.issuer`
	for _, issuer := range issuers {
		if len(issuer.Secret) <= maxSecretSize {
			tx.Exec(upsert, int64(issuer.Number), hex.EncodeToString(issuer.Secret), db.Time(&tx.Now), db.JSON(issuer))
		}
	}
}

// decodedStamp is what a denial's ID encodes: which run of a node, which policy version and which
// limit denied the request.
type decodedStamp struct {
	*decision.IDReader
	issuer  fleet.Issuer
	version int64
	// limit is empty if no limit decided the denial.
	limit string
}

// readStamp decodes the node, policy version and limit from a denial's ID. It returns nil if the ID
// does not encode them, or if this control plane does not know one of them.
func (s Store) readStamp(id decision.ID) *decodedStamp {
	if !id.Stamp.IsPresent {
		return nil
	}
	// Two runs of nodes may have the same node number. Prefer the first run to end after the
	// denial, and then the last run to end before it.
	const query = `SELECT issuer FROM issuers WHERE number = $1
		ORDER BY CASE WHEN seen_at >= $2 THEN 0 ELSE 1 END, abs(seen_at - $2) LIMIT 1`
	earliest := id.Instant().Add(-nodes.ClockSlack).UnixMicro()
	stamp := &decodedStamp{}
	if !s.tx.Get(query, []any{int64(id.Node), earliest}, db.JSON(&stamp.issuer)) {
		return nil
	}
	var p *policy.Policy
	if id.Stamp.Version != 0 {
		var err error
		stamp.version = stampedVersion(s.tx, id)
		p, err = s.versions.Policy(stamp.version)
		if err != nil {
			return nil
		}
	}
	stamp.IDReader = stamp.issuer.Reader(stamp.version, p)
	limit, ok := stamp.Limit(id)
	if !ok {
		return nil
	}
	stamp.limit = limit
	return stamp
}

// stampedVersion returns the policy version that decided a denial, or 0. The ID encodes the
// version's number only modulo decision.VersionCycle. So the result is the latest version that
// fits, had been proposed at the time, and may have decided requests.
func stampedVersion(tx *state.Tx, id decision.ID) (number int64) {
	const fitting = `FROM versions JOIN standings ON version = number
		WHERE (number - 1) % $1 + 1 = $2 AND (past <> '' OR review <> 'null' OR number IN ($3, $4))`
	var candidate int64
	if tx.Rollout != nil {
		candidate = tx.Rollout.Version
	}
	args := []any{decision.VersionCycle, int64(id.Stamp.Version), tx.Enforced, candidate}
	latest := id.Instant().Add(nodes.ClockSlack).UnixMicro()
	tx.Get(`SELECT coalesce(max(number), 0) `+fitting+` AND created_at <= $5`, append(args, latest), &number)
	// An ID's time is from the store's clock, which may be far behind, so try later versions too.
	// Do not do so after a restore, which may have given the number to another version.
	if number == 0 && !tx.Exists(`SELECT 1 FROM audit WHERE action = 'backup_restored' AND at > $1`, id.Time) {
		tx.Get(`SELECT coalesce(min(number), 0) `+fitting, args, &number)
	}
	return number
}

// explainFromStamp explains a denial that has no record, from what its ID encodes.
func (s Store) explainFromStamp(id decision.ID, stamp *decodedStamp) Explained {
	x := Explained{FromID: true}
	x.Explanation = decision.Explanation{
		Time:          id.Instant(),
		ID:            id,
		Node:          stamp.issuer.Node,
		Region:        stamp.issuer.Region,
		PolicyVersion: stamp.version,
		Canary:        canaryAt(s.tx, id),
		Reason:        id.Stamp.Reason(),
		Degraded:      id.Stamp.Degraded,
		Limit:         stamp.limit,
		Limits:        []decision.Verdict{},
		Attributes:    map[string]string{},
	}
	p := s.policyOf(&x)
	if p == nil {
		return x
	}
	if l := p.LimitNamed(x.Limit); l != nil {
		x.KeyedBy = p.Per(l)
		if len(x.KeyedBy) == 0 {
			x.Key = p.DescribeKey(l, nil)
		}
	} else if x.Reason == decision.UnknownCaller && p.Lookup != nil {
		x.KeyedBy = []string{p.Lookup.By()}
	}
	return x
}

// canaryAt returns the version that was in canary at the time of a denial, or 0.
func canaryAt(tx *state.Tx, id decision.ID) int64 {
	const query = `SELECT subject, details FROM audit
		WHERE at <= $1 AND action IN ('version_promoted', 'version_enforced', 'rollout_ended')
		ORDER BY seq DESC LIMIT 1`
	var subject, text string
	tx.Get(query, []any{id.Time}, &subject, &text)
	var details struct{ To fleet.Stage }
	if json.Unmarshal([]byte(text), &details) != nil || details.To != fleet.Canary {
		return 0
	}
	return versions.ParseSubject(subject)
}

// policyOf returns the policy that decided a denial, or nil if that cannot be read. Version 0 is a
// policy file that was not yet stored, and the enforced version stands in for it.
func (s Store) policyOf(x *Explained) *policy.Policy {
	p, _ := s.versions.Policy(cmp.Or(x.PolicyVersion, s.tx.Enforced))
	return p
}
