package control

import (
	"fmt"
	"time"

	"github.com/weirhq/weir/internal/control/refusal"

	"github.com/weirhq/weir/internal/agent/stats"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store/memory"
)

// denier is one run of a node, with a real engine and recorder.
type denier struct {
	reporter
	recorder *stats.Recorder
	engine   *engine.Engine
}

func (r *rig) startDenier(name, dataDir string, version int64, p Proposal) *denier {
	d := &denier{reporter: reporter{rig: r, instance: name}, recorder: stats.New(stats.Options{Node: name, Region: "eu", History: true, DataDir: dataDir})}
	r.Cleanup(d.recorder.Close)
	counters := must(memory.Open(memory.Options{}))(r)
	r.Cleanup(func() { _ = counters.Close() })
	d.engine = engine.New(engine.Options{Store: counters, Policy: policy.Empty(), Observer: d.recorder})
	d.engine.SetPlan(engine.Plan{Enforced: engine.Version{Policy: must(p.Compile(policy.Extras{}))(r), Number: version}})
	return d
}

// deny returns the id as an end user has it.
func (d *denier) deny(attributes ...string) decision.ID {
	c := &engine.Call{Request: decision.Request{Attributes: attributes}}
	if err := d.engine.Decide(d.Context(), c); err != nil || c.Decision.Allowed {
		d.Fatal(attributes, err)
	}
	return must(decision.ParseID(c.Decision.ID.String()))(d.rig)
}

func (d *denier) report() {
	for s := d.recorder.Next(decision.Burn{}, true); s != nil; s = d.recorder.Next(decision.Burn{}, true) {
		d.send(*s)
		d.recorder.Delivered(s)
	}
}

func (r *rig) confirms(id decision.ID, name, value string) bool {
	return must(r.Confirm(r.Context(), id, Guess{Attributes: map[string]string{name: value}}))(r).Confirmation.Matches
}

func stamps(r *rig) {
	p := source(`attributes: {key: {secret: true}}
limits:
  - {name: all, match: {path: /all}, rate: 0/s}
  - {name: docs, match: {path: "/docs/{doc}"}, per: doc, rate: 0/s}
  - {name: keyed, match: {path: /keyed}, per: key, rate: 0/s}
baseline: {per: tenant, rate: 0/s}`)
	d := r.startDenier("far", "", r.apply(p), p)
	var shared decision.ID
	for range 20 {
		d.deny("path", "/all", "tenant", "globex")
		shared = d.deny("path", "/all", "tenant", "acme")
	}
	for i := range 3000 {
		d.deny("tenant", fmt.Sprint(i))
	}
	tenant, doc, keyed, all := d.deny("tenant", "acme"), d.deny("path", "/docs/7"), d.deny("path", "/keyed", "key", "hush"), d.deny("path", "/all", "tenant", "new")
	byAddress := d.deny("ip", "2001:db8::1")
	d.report()
	r.pass(time.Minute)

	x := must(r.Explain(r.Context(), tenant))(r)
	r.expect("true far eu 2 baseline cost_too_large [tenant] true true", x.FromID, x.Node, x.Region, x.PolicyVersion, x.Limit, x.Reason, x.KeyedBy, x.Key == "", time.Since(x.Time) < time.Minute)
	r.expect("true false", r.confirms(tenant, "tenant", "acme"), r.confirms(tenant, "tenant", "globex"))
	r.expect("true true false", r.confirms(doc, "doc", "7"), r.confirms(doc, "path", "/docs/7"), r.confirms(doc, "doc", "8"))
	r.expect("true false", r.confirms(byAddress, "ip", "2001:db8::2"), r.confirms(byAddress, "ip", "2001:db9::1"))
	r.expect("(all)", must(r.Explain(r.Context(), all))(r).Key)
	x = must(r.Confirm(r.Context(), keyed, Guess{Attributes: map[string]string{"key": "hush", "password": "p"}}))(r)
	r.expect("key=sha256: 1 true", x.Key[:11], len(x.Attributes), r.confirms(keyed, "key", x.Attributes["key"]))
	x = must(r.Explain(r.Context(), shared))(r)
	r.expect("acme true", x.Attributes["tenant"], x.Like != decision.ID{})

	r.refuses(refusal.Conflict, "not for tenant=globex", failure(r.MarkDenial(r.Context(), ann, tenant, MarkRequest{Reason: "why", Attributes: map[string]string{"tenant": "globex"}})))
	r.expect("acme", must(r.MarkDenial(r.Context(), ann, tenant, MarkRequest{Reason: "why", Attributes: map[string]string{"tenant": "acme"}}))(r).Attributes["tenant"])
	stranger := tenant
	stranger.Node ^= 1
	r.refuses(refusal.NotFound, "has not reported", failure(r.Explain(r.Context(), stranger)))
}

// stampsOfADeadNode has a node that never reaches its control plane, and so runs its file as version 0.
func stampsOfADeadNode(r *rig) {
	p, dir := source("limits: [{name: a, match: {path: /a}, rate: 0/s}, {name: b, per: tenant, rate: 0/s}]"), r.TempDir()
	dead := r.startDenier("dead", dir, 0, p)
	id := dead.deny("tenant", "acme")
	dead.recorder.Next(decision.Burn{}, false)
	r.apply(p)
	r.pass(time.Minute)
	r.refuses(refusal.NotFound, "has not reported", failure(r.Explain(r.Context(), id)))

	r.startDenier("next", dir, 2, p).report()
	x := must(r.Explain(r.Context(), id))(r)
	r.expect("dead 0 b true", x.Node, x.PolicyVersion, x.Limit, r.confirms(id, "tenant", "acme"))
	third := r.startDenier("third", dir, 2, p)
	r.expect("1", len(third.recorder.Next(decision.Burn{}, false).Issuers))
}

func stampsWithALookup(r *rig) {
	p := source("attributes: {key: {secret: true}}\nlookup: {table: keys, by: key, unknown: deny}\nlimits: [{name: a, per: tenant, rate: 0/s}]")
	r.apply(p)
	const rows = "key,tenant\nk,acme\n"
	must(r.ImportTable(r.Context(), ann, "keys", Import{CSV: []byte(rows)}))(r)
	next := p
	next.Source += "# the next"
	canary := r.approved(next)
	must(r.Promote(r.Context(), ann, canary, Promotion{To: "canary", By: "tenant", Percent: new(1.0)}))(r)
	d := r.startDenier("far", "", 2, p)
	r.expect("<nil>", d.engine.Plan().Enforced.Lookup.SetRows([]byte(rows)))
	d.report()
	known, unknown := d.deny("key", "k"), d.deny("key", "made-up")
	r.pass(time.Minute)
	x := must(r.Explain(r.Context(), unknown))(r)
	r.expect("unknown_caller [key] 3 true false", x.Reason, x.KeyedBy, x.Canary, r.confirms(unknown, "key", "made-up"), r.confirms(unknown, "key", "k"))
	r.expect("true true", r.confirms(known, "key", "k"), r.confirms(known, "tenant", "acme"))
}
