package control

import (
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/control/access"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/frontend/admin/advice"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/testenv"
)

var (
	root = access.Root
	ann  = Actor{Name: "ann", Role: Approver}
	bob  = Actor{Name: "bob", Role: Approver}
)

// rig is a control plane on a new database, on a clock that the test moves.
type rig struct {
	*testing.T
	*Plane
	ahead       atomic.Int64
	newDatabase func(*testing.T) Options
}

// TestSuite runs every case on both databases.
func TestSuite(t *testing.T) {
	cases := map[string]func(*rig){
		"approval": approval, "invalid proposals": invalidProposals, "conflicts": conflicts, "repeats": repeats, "rollback": rollback,
		"two copies": twoCopies, "emergency": emergency, "respelling": respelling, "canary": canary, "schedule": schedule, "file": policyFile, "several planes": severalPlanes,
		"exemptions": testExemptions, "tables": testTables, "tokens": testTokens, "secrets": secrets, "reports": reports, "usage": testUsage,
		"history": history, "denials": testDenials, "size of denials": denialsStayWithinTheirSize, "error budget": errorBudget, "version report": versionReport, "resets": resets,
		"weakening": weakening, "acknowledging": acknowledging, "stamps": stamps, "stamps of a dead node": stampsOfADeadNode, "stamps with a lookup": stampsWithALookup,
		"audit filters": auditFilters, "tampering": tampering, "refusals": refusalFlood, "backup": testBackup, "newer schema": newerSchema,
	}
	run := func(t *testing.T, newDatabase func(*testing.T) Options) {
		for name, test := range cases {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				r := &rig{T: t, newDatabase: newDatabase}
				r.Plane = r.open(newDatabase(t))
				test(r)
			})
		}
	}
	t.Run("sqlite", func(t *testing.T) {
		run(t, func(t *testing.T) Options { return Options{DataDir: t.TempDir()} })
	})
	t.Run("postgres", func(t *testing.T) {
		server := testenv.StartPostgres(t)
		run(t, func(t *testing.T) Options {
			return Options{Database: server.NewDatabase(t) + "&default_transaction_isolation=serializable"}
		})
	})
}

func (r *rig) open(options Options) *Plane {
	options.RootToken, options.Clock = "root", func() time.Time { return time.Now().Add(time.Duration(r.ahead.Load())) }
	p := must(Open(options))(r)
	r.Cleanup(func() { _ = p.Close() })
	return p
}

func (r *rig) pass(d time.Duration) { r.ahead.Add(int64(d)) }

func must[T any](value T, err error) func(*rig) T {
	return func(r *rig) T {
		r.Helper()
		if err != nil {
			r.Fatal(err)
		}
		return value
	}
}

func failure[T any](_ T, err error) error { return err }

func with(values ...any) []any { return values }

// refuses looks for text in the message that users get, which includes the advice for a hint.
func (r *rig) refuses(kind refusal.Kind, text string, err error) {
	r.Helper()
	if refused, ok := errors.AsType[*Refusal](err); !ok || refused.Kind != kind || !strings.Contains(advice.Describe(err), text) {
		r.Errorf("got %#v, want kind %d and %q", err, kind, text)
	}
}

func (r *rig) expect(want string, got ...any) {
	r.Helper()
	testenv.Prints(r, want, got...)
}

func source(text string) Proposal {
	return Proposal{Document: policy.Document{Source: "owner: ops\n" + text + "\n"}, Reason: "why"}
}

func atRate(n int) Proposal {
	return source(fmt.Sprintf("limits: [{name: chat, per: [tenant, user], rate: %d/min}]", n))
}

func (r *rig) apply(p Proposal) int64 {
	r.Helper()
	return must(r.Apply(r.Context(), root, p))(r).Number
}

func (r *rig) approved(p Proposal) int64 {
	r.Helper()
	n := must(r.Propose(r.Context(), ann, p))(r).Number
	must(r.Approve(r.Context(), bob, n, Verdict{}))(r)
	return n
}

func (r *rig) promote(n int64, to string) error {
	return failure(r.Promote(r.Context(), ann, n, Promotion{To: to}))
}

func (r *rig) states() (states []string) {
	for _, v := range must(r.History(r.Context(), 0, 100))(r) {
		states = append(states, v.State)
	}
	return states
}

func (r *rig) sent() fleet.State { return must(r.Watch(r.Context(), fleet.Cursor{}))(r) }

// actions leaves out those of the starter policy.
func (r *rig) actions(f Filter) (actions []string) {
	f.Most, f.After = 1000, max(f.After, 2)
	for _, e := range must(r.Entries(r.Context(), f))(r).Entries {
		actions = append(actions, e.Action)
	}
	return actions
}

func (r *rig) verify(p *Plane) error {
	page := must(p.Entries(r.Context(), Filter{Most: 1000}))(r)
	chain := new(AuditPage).Head
	for _, e := range page.Entries {
		if err := chain.Verify(e); err != nil {
			return err
		}
	}
	return chain.VerifyEnd(page.Head)
}
