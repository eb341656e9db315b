package policy

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/base/httperr"
)

func TestAnUnreadFieldRefusesOnlyWhereALimitNeedsIt(t *testing.T) {
	const (
		refused = "refused"
		// others makes the policy large enough to be indexed.
		others = ", {name: x, match: {path: /x}, rate: 1/s}, {name: y, match: {path: /y}, rate: 1/s}, {name: z, match: {path: /z}, rate: 1/s}"
		lookup = "lookup: {by: key, table: t}\n"
	)
	for _, c := range []struct{ top, limit, path, want string }{
		{"", "match: {path: /login}, per: user", "/login", refused},
		{"", "match: {path: /login}, per: user", "/LOGIN;a", refused},
		{"", "match: {path: /login}, per: user", "/upload", "[baseline]"},
		{"", "per: user, if_missing: skip", "/", refused},
		{"", "per: [user, absent], if_missing: skip", "/", "[baseline]"},
		{"", "per: user, unit: tokens", "/", "[baseline]"},
		{"", "per: user, expires: 1960-01-01", "/", "[baseline]"},
		{"", "per: user, shadow: true", "/", "[baseline]"},
		{"", "match: {user: ann}", "/", refused},
		{"", "match: {user: ann, method: GET}", "/", "[baseline]"},
		{"", "except: {user: ann}", "/", refused},
		{"", "except: {user: ann, method: GET}", "/", "[a]"},
		{"", "per: user, except: {path: /upload}", "/upload", "[baseline]"},
		{"", "overrides: [{match: {key: k1}, rate: 0/s}]", "/", refused},
		{"", "overrides: [{match: {path: /}, rate: 9/s}, {match: {key: k1}, rate: 0/s}]", "/", "[a]"},
		{"exemptions: [{name: e, match: {ip: 10.0.0.1}}]\n", "per: user", "/", "[]"},
		{"exemptions: [{name: e, match: {key: k1}}]\n", "per: ip", "/", "[a]"},
		{"baseline: {per: user, rate: 1/s}\n", "match: {path: /login}", "/", refused},
		{lookup, "match: {path: /login}, per: tenant", "/login", refused},
		{lookup, "match: {path: /login}, per: tenant", "/upload", "[baseline]"},
		{lookup, "per: ip", "/", refused}, // the row has a rate of its own
		{"lookup: {by: key, table: t, unknown: deny}\n", "match: {path: /login}", "/upload", refused},
	} {
		p, err := Parse([]byte(c.top + "attributes: {user: {json: username}, key: {json: key, secret: true}}\nlimits: [{name: a, rate: 5/s, " + c.limit + "}" + others + "]"))
		if err != nil {
			t.Fatal(err)
		}
		if p.Lookup != nil {
			p.Lookup.SetTable(Table{"k1": {"tenant": "acme", "rate:a": "1/s"}})
		}
		unread := BodyTooLarge.Value()
		attributes := []string{"ip", "10.0.0.1", "method", "POST", "path", c.path, "user", unread, "key", unread}
		e := Evaluation{LoosePath: true}
		err = p.Evaluate(&e, attributes, nil, 0)
		var names []string
		for _, a := range e.Applied {
			names = append(names, a.Limit.Name)
			if key := p.DescribeKey(a.Limit, a.Key); strings.Contains(key, "too large") {
				t.Errorf("%s: counted under %s", c.limit, key)
			}
		}
		got := fmt.Sprint(names)
		if refusal, ok := errors.AsType[httperr.Problem](err); ok && refusal.Status == http.StatusRequestEntityTooLarge {
			got = refused
		} else if err != nil {
			t.Fatal(err)
		}
		if got != c.want {
			t.Errorf("%s%s at %s: got %s, want %s", c.top, c.limit, c.path, got, c.want)
		}

		// A program may supply the values itself, and the next request starts clean.
		if err := p.Evaluate(&e, append(attributes, "user", "ann", "key", "k1"), nil, 0); err != nil {
			t.Errorf("%s, with the values appended: %v", c.limit, err)
		}
		_ = p.Evaluate(&e, attributes, nil, 0)
		if err := p.Evaluate(&e, attributes[:6], nil, 0); err != nil {
			t.Errorf("%s, for the next request: %v", c.limit, err)
		}
	}
}
