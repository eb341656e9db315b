package control

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/limit/policy"
)

// States of a version, besides the stages of a rollout. Some are an exemption's too.
const (
	proposed   = "proposed"
	approved   = "approved"
	rejected   = "rejected"
	enforced   = "enforced"
	superseded = "superseded"
	rolledBack = "rolled_back"
	// outdated was proposed on a version that is no longer the enforced one.
	outdated = "outdated"
)

// Version is an immutable policy, and what has become of it.
type Version struct {
	Number int64  `json:"version"`
	State  string `json:"state"`
	// Base was enforced when this one was proposed. It must still be for this one to be promoted.
	Base        int64           `json:"base"`
	Author      string          `json:"author"`
	Owner       string          `json:"owner"`
	Reason      string          `json:"reason"`
	CreatedAt   time.Time       `json:"created_at"`
	EffectiveAt time.Time       `json:"effective_at,omitzero"`
	Digest      string          `json:"digest"`
	Review      *Review         `json:"review,omitempty"`
	Changes     []policy.Change `json:"changes"`
	// Acknowledged names the budgets that it is allowed to start afresh.
	Acknowledged []string `json:"acknowledged,omitempty"`
	// Unacknowledged has those that promoting it must name. It is given only for one version.
	Unacknowledged []policy.Afresh `json:"unacknowledged,omitempty"`
	// Rollout is given while the version is in one.
	Rollout *fleet.Rollout `json:"rollout,omitempty"`
	// Document is given only when one version is asked for.
	*policy.Document
	// Unchanged says that the call found its work already done.
	Unchanged bool     `json:"unchanged,omitempty"`
	Warnings  []string `json:"warnings,omitempty"`
}

func versionSubject(number int64) string { return fmt.Sprint("version ", number) }

// versionOfSubject is 0 for a subject that is no version.
func versionOfSubject(subject string) int64 {
	number, _ := strconv.ParseInt(strings.TrimPrefix(subject, "version "), 10, 64)
	return number
}

func digestOf(d policy.Document) string {
	sum := sha256.Sum256([]byte(toJSON(d)))
	return hex.EncodeToString(sum[:])
}

// versions takes what follows WHERE.
func (t *tx) versions(where string, args ...any) []Version {
	all := list(
		t,
		`SELECT number, base, author, owner, reason, created_at, effective_at, digest, changes, review, past, acknowledged
		FROM versions JOIN standings ON version = number WHERE `+where,
		args,
		func(v *Version) []any {
			return with(
				&v.Number,
				&v.Base,
				&v.Author,
				&v.Owner,
				&v.Reason,
				asTime{&v.CreatedAt},
				asTime{&v.EffectiveAt},
				&v.Digest,
				asJSON{&v.Changes},
				asJSON{&v.Review},
				&v.State,
				asJSON{&v.Acknowledged},
			)
		},
	)
	for i := range all {
		all[i].State = t.stateOf(&all[i])
		if t.Rollout != nil && t.Rollout.Version == all[i].Number {
			all[i].Rollout = t.Rollout
		}
	}
	return all
}

// stateOf finds the version's past in its State.
func (t *tx) stateOf(v *Version) string {
	switch {
	case v.Number == t.Enforced:
		return enforced
	case t.Rollout != nil && t.Rollout.Version == v.Number:
		return string(t.Rollout.Stage)
	case v.Review != nil && v.Review.Verdict == rejected:
		return rejected
	case v.State != "":
		return v.State
	case v.Base != t.Enforced:
		return outdated
	case v.Review != nil:
		return approved
	}
	return proposed
}

func (t *tx) version(number int64) (Version, error) {
	if found := t.versions(`number = $1`, number); len(found) == 1 {
		return found[0], nil
	}
	return Version{}, refusal(http.StatusNotFound, "there is no version %d", number)
}

func (t *tx) document(number int64) (d policy.Document) {
	t.get(`SELECT document FROM versions WHERE number = $1`, with(number), asJSON{&d})
	return d
}

// policy is shared, so its lookup must be given no rows.
func (t *tx) policy(number int64) (*policy.Policy, error) {
	const kept = 8
	var digest string
	if !t.get(`SELECT digest FROM versions WHERE number = $1`, with(number), &digest) {
		return nil, refusal(http.StatusNotFound, "there is no version %d", number)
	}
	t.mu.Lock()
	p := t.compiled[digest]
	t.mu.Unlock()
	if p != nil {
		return p, nil
	}
	p, err := t.document(number).Compile(policy.Extras{})
	if err != nil {
		return nil, conflict("this control plane cannot read version %d: %.500s", number, err)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.compiled) >= kept {
		clear(t.compiled)
	}
	t.compiled[digest] = p
	return p, nil
}

// compile also hides the document's secrets.
func compile(d *policy.Document) (*policy.Policy, error) {
	p, err := d.Compile(policy.Extras{})
	if err == nil {
		*d, err = p.HideSecrets(*d)
	}
	return p, invalidPolicy(err)
}

// History lists versions below a number, or with 0 from the latest, newest first.
func (p *Plane) History(ctx context.Context, before int64, most int) (all []Version, err error) {
	err = p.read(ctx, func(t *tx) error {
		all = t.versions(`number < $1 ORDER BY number DESC LIMIT $2`, cmp.Or(before, math.MaxInt64), most)
		return nil
	})
	return all, err
}

// Show gives a version with its document. 0 is the enforced one.
func (p *Plane) Show(ctx context.Context, number int64) (v Version, err error) {
	err = p.read(ctx, func(t *tx) (err error) {
		v, err = t.version(cmp.Or(number, t.Enforced))
		v.Document = new(t.document(v.Number))
		t.lookAhead(&v)
		return err
	})
	return v, err
}

// DiffRequest is what to compare: a version or a document, against a version.
type DiffRequest struct {
	// From is by default the enforced version, or for that one and those before it, their base.
	From int64 `json:"from,omitempty"`
	// To is by default the version in rollout, and else the latest.
	To int64 `json:"to,omitempty"`
	policy.Document
}

// Diff is what changes from one version to another. To is 0 for a document.
type Diff struct {
	From    int64           `json:"from"`
	To      int64           `json:"to"`
	Changes []policy.Change `json:"changes"`
}

// Diff stores nothing.
func (p *Plane) Diff(ctx context.Context, c DiffRequest) (d Diff, err error) {
	var from, to *policy.Policy
	if c.Source != "" {
		to, err = compile(&c.Document)
		if err != nil {
			return d, err
		}
	}
	err = p.read(ctx, func(t *tx) (err error) {
		d.From = cmp.Or(c.From, t.Enforced)
		if to == nil {
			d.To = c.To
			if d.To == 0 && t.Rollout != nil {
				d.To = t.Rollout.Version
			} else if d.To == 0 {
				t.get(`SELECT coalesce(max(number), 0) FROM versions`, nil, &d.To)
			}
			to, err = t.policy(d.To)
			if err != nil {
				return err
			}
			if c.From == 0 && d.To <= t.Enforced {
				t.get(`SELECT base FROM versions WHERE number = $1`, with(d.To), &d.From)
			}
		}
		if d.From != 0 {
			from, err = t.policy(d.From)
		}
		return err
	})
	if err == nil {
		d.Changes = policy.Diff(from, to)
	}
	return d, err
}
