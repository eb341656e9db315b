package engine

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/testenv"
)

// stamping is an observer that only has an issuer.
type stamping struct{ issuer *decision.Issuer }

func (stamping) Decided(context.Context, *Call)           {}
func (stamping) Finished(decision.Labels, decision.Usage) {}
func (s stamping) Issuer() *decision.Issuer               { return s.issuer }

func TestAStampedIDTellsItsKeyOnlyToTheSecret(t *testing.T) {
	for _, others := range []int{0, 5000} {
		var limits strings.Builder
		for i := range others {
			fmt.Fprintf(&limits, "{name: l%d, match: {path: /%[1]d}, rate: 1/s},", i)
		}
		p, err := policy.Parse([]byte("limits: [" + limits.String() + "{name: a, per: user, rate: 0/s}]"))
		if err != nil {
			t.Fatal(err)
		}
		counters, _ := memory.Open(memory.Options{})
		defer counters.Close()
		issuer := decision.NewIssuer()
		e := New(Options{Store: counters, Policy: p, Observer: stamping{issuer}})
		const version = 2*decision.VersionCycle + 7
		e.SetPlan(Plan{Enforced: Version{p, version}})
		reader, outsider := issuer.Identity().Reader(version, p), decision.NewIssuer().Identity().Reader(version, p)

		c := &Call{Request: decision.Request{Attributes: []string{"user", "ann"}}}
		causes, guessed := map[uint64]bool{}, 0
		for range 100 {
			if err := e.Decide(t.Context(), c); err != nil {
				t.Fatal(err)
			}
			id, _ := decision.ParseID(c.Decision.ID.String())
			limit, _ := reader.Limit(id)
			testenv.Equal(t, "the id as text", id, c.Decision.ID)
			testenv.Equal(t, "what it says", fmt.Sprint(limit, " ", id.Stamp.Version, " ", id.Stamp.Reason(), " ", reader.Confirms(id, c.Decision.Deciding.Key)), "a 7 cost_too_large true")
			causes[id.Cause] = true
			if outsider.Confirms(id, c.Decision.Deciding.Key) {
				guessed++
			}
		}
		if len(causes) < 95 || guessed > 3 {
			t.Errorf("100 ids for one key have %d causes, and another secret confirms %d", len(causes), guessed)
		}
		if n := testing.AllocsPerRun(100, func() { _ = e.Decide(t.Context(), c) }); n > 0 {
			t.Errorf("a denial allocates %v times", n)
		}
	}
}
