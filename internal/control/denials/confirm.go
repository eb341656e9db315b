package denials

import (
	"maps"

	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/tables"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Guess lists the attributes that an operator believes a denied request had.
type Guess struct {
	Attributes map[string]string `json:"attributes"`
}

// Confirmation is the result of checking whether the attributes that an operator guessed produce
// the counter key of a denial.
type Confirmation struct {
	// Key is the counter key that the guessed attributes produce.
	Key     string `json:"key"`
	Matches bool   `json:"matches"`
}

// Confirm checks whether the guessed attributes produce the counter key of the denial x, and sets
// x.Confirmation. If x has no record and the keys match, Confirm also fills in x's key and the
// attributes that make up the key.
func (s Store) Confirm(x *Explained, guess Guess) error {
	p := s.policyOf(x)
	if p == nil {
		const format = "this control plane cannot read version %d, which gave that denial"
		return refusal.Conflict.New(format, x.PolicyVersion)
	}
	attributes := completeGuess(s.tx, p, guess, x.Region)
	var key []byte
	var guessed, recorded string
	limit := p.LimitNamed(x.Limit)
	switch {
	case limit != nil:
		applied, err := p.CounterFor(limit, attributes)
		if err != nil {
			return refusal.Invalid.New("%v", err)
		}
		key = applied.Key
		guessed = p.DescribeKey(limit, key)
		recorded = x.Key
	case x.Reason == decision.UnknownCaller && p.Lookup != nil:
		by := p.Lookup.By()
		key = []byte(p.Normalize(by, attributes[by]))
		guessed = by + "=" + policy.Printable(string(key))
		recorded = by + "=" + policy.Printable(x.Attributes[by])
	default:
		return refusal.Conflict.New("that request was denied as %s, which has no key to confirm", x.Reason)
	}
	x.Confirmation = &Confirmation{Key: guessed, Matches: guessed == recorded}
	if !x.FromID {
		return nil
	}
	if stamp := s.readStamp(x.ID); stamp != nil && len(x.KeyedBy) > 0 {
		x.Confirmation.Matches = stamp.Confirms(x.ID, key)
	}
	if !x.Confirmation.Matches {
		return nil
	}
	// Copy only the attributes that make up the key, since any other guessed attribute could be
	// wrong, or a secret.
	x.Key = guessed
	for _, name := range x.KeyedBy {
		if value := p.Normalize(name, attributes[name]); value != "" {
			x.Attributes[name] = value
		}
	}
	return nil
}

// completeGuess returns the guessed attributes, plus those that a node would have added: the
// region, and the cells of the caller's row in the lookup table.
func completeGuess(tx *state.Tx, p *policy.Policy, guess Guess, region string) map[string]string {
	attributes := map[string]string{}
	if l := p.Lookup; l != nil && guess.Attributes[l.By()] != "" {
		for column, text := range tables.CellsFor(tx, l, guess.Attributes[l.By()]) {
			if name := l.ColumnName(column); p.Reads(name) {
				attributes[name] = text
			}
		}
	}
	// The row may have changed since the denial, so the operator's values win.
	maps.Copy(attributes, guess.Attributes)
	if region != "" {
		attributes["region"] = region
	}
	return attributes
}
