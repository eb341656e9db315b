package control

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/limit/engine"
)

const (
	silentAfter  = 3 * fleet.ReportEvery
	forgetAfter  = 24 * time.Hour
	maxEventSize = 16 << 10
)

// Local is the control plane as its own node sees it.
func (p *Plane) Local() fleet.Control { return local{p} }

type local struct{ *Plane }

func (l local) Report(ctx context.Context, r fleet.Report) error {
	return l.Plane.Report(ctx, system, r)
}

// Report takes a node's.
func (p *Plane) Report(ctx context.Context, actor Actor, r fleet.Report) error {
	r.Instance = storable(r.Instance, maxNameSize)
	if r.Instance == "" {
		return invalid("a report needs an instance")
	}
	r.Status.HasFile = r.Status.HasFile && actor == system
	return p.change(ctx, actor, func(t *tx) error {
		t.exec(`INSERT INTO nodes (instance, seen_at, status, detail) VALUES ($1, $2, $3, $4)
			ON CONFLICT (instance) DO UPDATE SET seen_at = excluded.seen_at, status = excluded.status, detail = excluded.detail`,
			r.Instance, asTime{&t.at}, asJSON{r.Status}, asJSON{r.Detail})
		t.takeSlice(r.Instance, r.Slice, r.Sent)
		if r.Leaving {
			t.exec(`DELETE FROM nodes WHERE instance = $1`, r.Instance)
		}
		t.exec(`DELETE FROM nodes WHERE seen_at < $1`, t.at.Add(-forgetAfter).UnixMicro())
		if r.Shadow != nil && t.Rollout != nil && t.Rollout.Run == r.Shadow.Run {
			t.exec(
				`INSERT INTO comparisons (run, instance, counts) VALUES ($1, $2, $3) ON CONFLICT (run, instance) DO UPDATE SET counts = excluded.counts`,
				r.Shadow.Run,
				r.Instance,
				asJSON{r.Shadow},
			)
		}
		for _, e := range r.Events {
			t.takeEvent(e)
		}
		t.takeUsage(r.Usage)
		return nil
	})
}

// takeEvent refuses none, since the node would send it for ever.
func (t *tx) takeEvent(e fleet.Event) {
	id := storable(e.ID, maxNameSize)
	if t.get(`SELECT 1 FROM audit WHERE event_id = $1`, with(id), new(int)) {
		return
	}
	if len(e.Details) > maxEventSize || !json.Valid(e.Details) || !utf8.Valid(e.Details) {
		e.Details = json.RawMessage(`{}`)
	}
	if e.Time.Unix() <= 0 || e.Time.After(t.at.Add(forgetAfter)) {
		e.Time = t.at
	}
	// A later release may have more kinds, and none may pass for the control plane's own.
	if !event.Kind(e.Kind).IsAudited() {
		e.Kind, e.Subject = "node_event", e.Kind+" "+e.Subject
	}
	t.append(audit.Entry{
		Time: e.Time, Actor: t.actor.Name, Action: e.Kind, Subject: storable(e.Subject, maxNameSize),
		Node: cmp.Or(storable(e.Node, maxNameSize), "(unnamed)"), Details: e.Details,
	}, id)
	var use fleet.Use
	if e.Kind == string(event.ExemptionUsed) && json.Unmarshal(e.Details, &use) == nil && use.Temporary &&
		use.Requests > 0 &&
		use.Requests < 1e12 {
		exemption, _ := strconv.ParseInt(strings.TrimPrefix(e.Subject, "exemption "), 10, 64) // 0 is no exemption's
		t.exec(`UPDATE exemptions SET uses = uses + $1 WHERE id = $2`, use.Requests, exemption)
	}
}

// FleetStatus is what should run, and what does.
type FleetStatus struct {
	Version int64          `json:"version"`
	Rollout *fleet.Rollout `json:"rollout,omitempty"`
	// File is set if a policy file is the source of truth.
	File string `json:"file,omitempty"`
	// Open has the proposals that can still be promoted.
	Open []Version `json:"open"`
	// Shadow sums all nodes' counts for the rollout's latest stay in shadow.
	Shadow *engine.Comparison `json:"shadow,omitempty"`
	Guard  *Guard             `json:"guard,omitempty"`
	Burned *Burned            `json:"burned,omitempty"`
	Nodes  []NodeStatus       `json:"nodes"`
}

// NodeStatus is a node's last report.
type NodeStatus struct {
	fleet.Status
	SeenAt time.Time `json:"seen_at"`
	// State is current, behind, refusing, silent or stale.
	State    string `json:"state"`
	instance string
}

// Status asks no node.
func (p *Plane) Status(ctx context.Context) (s FleetStatus, err error) {
	err = p.read(ctx, func(t *tx) error {
		s = FleetStatus{
			Version: t.Enforced,
			Rollout: t.Rollout,
			File:    p.options.File,
			Guard:   t.guard(),
			Burned:  t.Burned,
			Nodes:   t.nodes(),
		}
		s.Open = slices.DeleteFunc(
			t.versions(`base = $1 ORDER BY number DESC LIMIT 20`, t.Enforced),
			func(v Version) bool { return v.State != proposed && v.State != approved },
		)
		if t.Rollout != nil && t.Rollout.Run != "" {
			s.Shadow = &engine.Comparison{
				Run:    t.Rollout.Run,
				Limits: []engine.Difference{},
				Keys:   []engine.Difference{},
			}
			for _, c := range list(t, `SELECT counts FROM comparisons WHERE run = $1`, with(t.Rollout.Run), func(c *engine.Comparison) []any { return with(asJSON{c}) }) {
				s.Shadow.Add(c)
			}
		}
		return nil
	})
	return s, err
}

func (t *tx) nodes() []NodeStatus {
	all := list(
		t,
		`SELECT instance, seen_at, status FROM nodes ORDER BY seen_at DESC`,
		nil,
		func(n *NodeStatus) []any { return with(&n.instance, asTime{&n.SeenAt}, asJSON{&n.Status}) },
	)
	shown := all[:0]
	started := map[string]time.Time{}
	for _, n := range all {
		silence := t.at.Sub(n.SeenAt)
		n.Age += silence.Milliseconds()
		switch {
		case n.SeenAt.Before(started[n.Name]) || silence > silentAfter && !started[n.Name].IsZero():
			continue // it has been restarted
		case n.Stale || silence > silentAfter && n.Age > n.StaleAfter:
			n.State = "stale"
			n.Stale = true
		case silence > silentAfter:
			n.State = "silent"
		case n.Refusal != "":
			n.State = "refusing"
		case n.Epoch != t.Epoch || n.Revision < t.Revision || n.Version != t.Enforced:
			n.State = "behind"
		default:
			n.State = "current"
		}
		shown = append(shown, n)
		if started[n.Name].IsZero() {
			started[n.Name] = n.SeenAt.Add(-time.Duration(n.Uptime) * time.Millisecond)
		}
	}
	slices.SortStableFunc(shown, func(a, b NodeStatus) int { return strings.Compare(a.Name, b.Name) })
	return shown
}
