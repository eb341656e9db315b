package engine

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store/memory"
)

func TestTheShortcutAnswersAsDecideDoes(t *testing.T) {
	for limit, isPlain := range map[string]bool{
		"rate: 7/3s": true, "per: [user, tenant], rate: 50/s, burst: 9": true, "per: ip, rate: 9/s, if_missing: deny": true, "per: user, rate: 9/s, if_missing: skip": true,
		"per: path, rate: 9/s": false, "per: login, rate: 9/s": false, "per: key, rate: 9/s": false, "rate: 9/s, shadow: true": false, "rate: 9/day": false, "rate: 9/s, unit: tokens": false,
		"rate: 9/s, match: {user: a}": false, "rate: 9/s, except: {user: a}": false, "rate: 9/s, overrides: {match: {user: a}, burst: 3}": false, "rate: 0/s": false,
		"rate: 9/s, count_if: {status: 401}": false, "rate: 9/s, reserve: {match: {user: a}, share: 50%}": false, "rate: 9/s, expires: 1970-01-01T00:00:09Z": false,
	} {
		p, err := policy.Parse([]byte("{attributes: {login: {lowercase: true}, key: {secret: true}}, limits: {name: a, " + limit + "}}"))
		if err != nil {
			t.Fatal(err)
		}
		var now atomic.Int64
		var engines [2]*Engine
		for i := range engines {
			counters, _ := memory.Open(memory.Options{Clock: now.Load})
			defer counters.Close()
			engines[i] = New(Options{Store: counters, Policy: p, Clock: now.Load})
		}
		decide := func(e *Engine, attributes []string) string {
			c := &Call{Request: decision.Request{Attributes: attributes}}
			if err := e.Decide(t.Context(), c); err != nil || !c.Decision.Allowed || c.Decision.Deciding == nil {
				return fmt.Sprint(err, c.Decision.Reason)
			}
			l := c.Decision.Deciding
			return fmt.Sprint(Admission{l.Limit.Name, c.Decision.PolicyVersion, l.Remaining.Digits, l.ResetAfter})
		}
		names := strings.Fields("user tenant ip path login key")
		values := []string{"a", "A", "", "/a//", "192.0.2.1", "::ffff:192.0.2.1", "2001:db8::1", strings.Repeat("x", 99), strings.Repeat("x", 5000)}
		random, taken := rand.New(rand.NewPCG(3, 4)), 0
		for range 3000 {
			now.Add(1 + random.Int64N(1<<random.IntN(21)))
			var attributes []string
			for range random.IntN(8) {
				attributes = append(attributes, names[random.IntN(len(names))], values[random.IntN(len(values))])
			}
			admission, ok := engines[0].Shortcut(attributes)
			got := fmt.Sprint(admission)
			taken++
			if !ok {
				got, taken = decide(engines[0], attributes), taken-1
			}
			if want := decide(engines[1], attributes); got != want {
				t.Fatalf("%s: %.99q got %s, want %s", limit, attributes, got, want)
			}
		}
		if isPlain != (taken > 0) {
			t.Errorf("%s: %d took the shortcut", limit, taken)
		}
	}
}
