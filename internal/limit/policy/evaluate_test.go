package policy

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"
)

// applied spells out the limits that apply, each with its key and size.
func applied(t *testing.T, p *Policy, now int64, attributes ...string) string {
	t.Helper()
	var e Evaluation
	if err := p.Evaluate(&e, attributes, nil, now); err != nil {
		t.Fatal(err)
	}
	var words []string
	for _, a := range e.Applied {
		words = append(words, fmt.Sprintf("%s[%s]%d", a.Limit.Name, p.DescribeKey(a.Limit, a.Key), a.Quota.Rule.Limit))
	}
	return strings.Join(words, " ")
}

func TestNormalisation(t *testing.T) {
	for _, c := range []struct{ name, value, want string }{
		{"method", "post", "POST"},
		{"host", "API.Example.com", "api.example.com"},
		{"path", "/a//b/./c/../d/?x=1", "/a/b/d"},
		{"path", "/%61pi/%2e%2E/x", "/x"},
		{"path", "/a%2fb", "/a%2Fb"},
		{"path", "/%2561", "/%2561"},
		{"path", "/../..", "/"},
		{"path", "http://example.com/a?b", "/a"},
		{"ip", "::ffff:192.0.2.1", "192.0.2.1"},
		{"ip", "192.0.2.1:5000", "192.0.2.1"},
		{"ip", "[2001:DB8:0:1::7%eth0]:443", "2001:db8:0:1::/64"},
		{"user", "Alice", "Alice"},
	} {
		p := mustParse(t, "limits: [{name: a, rate: 1/s, per: "+c.name+"}]")
		if got, want := applied(t, p, 0, c.name, c.value), "a["+c.name+"="+c.want+"]1"; got != want {
			t.Errorf("%s gives %s, want %s", c.value, got, want)
		}
	}
}

func TestWhichLimitsApply(t *testing.T) {
	p := mustParse(t, `
ipv6_prefix: 48
limits:
  - name: chat
    match: {path: /api/chat, method: [post, PUT]}
    except: {ip: 10.0.0.0/8, agent: "probe*"}
    per: user
    rate: 5/s
    overrides:
      - {match: {plan: [pro, max]}, rate: 50/s}
      - {match: {plan: max}, rate: 500/s}
  - {name: export, match: {path: "/reports/{report}/export"}, per: report, concurrency: 2}
  - {name: keyed, match: {path: /keyed/*}, per: key, if_missing: skip, rate: 3/s}
  - {name: trial, match: {path: /new}, rate: 4/s, shadow: true}
  - {name: sale, match: {path: /sale}, rate: 6/s, not_before: 2030-01-01, expires: 2030-01-02}
  - {name: spend, unit: tokens, rate: 7/s}
exemptions:
  - {name: move, match: {user: acme}, limits: [chat], expires: 2030-01-01T12:00:00Z}
baseline: {rate: 9/s}`)
	const baseline = "baseline[(all)]9"
	for _, c := range []struct {
		hour             int
		attributes, want string
	}{
		{0, "path /api/chat method post user u", "chat[user=u]5"},
		{0, "path /api/chat method post user u plan max", "chat[user=u]50"},
		{0, "path /api/chat method get user u", baseline},
		{0, "path /api/chat user u", baseline},
		{0, "path /api/chat method put ip 10.1.1.1 agent probe/1", baseline},
		{0, "path /api/chat method put ip 10.1.1.1", "chat[user=(missing, ip 10.1.1.1)]5"},
		{0, "path /api/chat method put ip 2001:db8:1:2::1", "chat[user=(missing, ip 2001:db8:1::/48)]5"},
		{0, "path /api/chat method put", "chat[user=(missing)]5"},
		{11, "path /api/chat method put user acme", ""},
		{12, "path /api/chat method put user acme", "chat[user=acme]5"},
		{0, "path /reports/7/export report forged", "export[report=7]2"},
		{0, "path /reports/7/8/export", baseline},
		{0, "path /keyed/a/b key k", "keyed[key=k]3"},
		{0, "path /keyed/a/b", baseline},
		{0, "path /new", "trial[(all)]4 " + baseline},
		{-1, "path /sale", baseline},
		{0, "path /sale", "sale[(all)]6"},
		{24, "path /sale", baseline},
	} {
		now := time.Date(2030, 1, 1, c.hour, 0, 0, 0, time.UTC).UnixMicro()
		if got := applied(t, p, now, strings.Fields(c.attributes)...); got != c.want {
			t.Errorf("%s at hour %d: got %q, want %q", c.attributes, c.hour, got, c.want)
		}
	}
}

func TestDefaultBaseline(t *testing.T) {
	for _, c := range []struct {
		source, attribute string
		applies           bool
	}{
		{"limits: [{name: a, match: {path: /a}, rate: 1/s}]", "user", true},
		{"limits: [{name: a, match: {path: /a}, rate: 1/s}]", "other", false},
		{"limits: [{name: a, match: {path: /a}, rate: 1/s, shadow: true}]", "user", false},
		{"{limits: [{name: a, match: {path: /a}, rate: 1/s}], baseline: none}", "user", false},
	} {
		if got := applied(t, mustParse(t, c.source), 0, c.attribute, "x"); strings.HasSuffix(got, "user=x]1000") != c.applies || !c.applies && got != "" {
			t.Errorf("%s with a %s: got %q", c.source, c.attribute, got)
		}
	}
}

func TestIndexFindsWhatAScanFinds(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	pick := func(words string) string {
		all := strings.Fields(words)
		return all[random.IntN(len(all))]
	}
	patterns := map[string]string{
		"path":   "/ /a /a/b /a/* /a* * */b /a/{x} /{x}/b /a/{x}/c /b/*/c /ab",
		"tenant": "t1 t2 t3 t* *1 * t*1",
		"ip":     "10.0.0.0/8 10.1.0.0/16 10.1.2.3 0.0.0.0/0 2001:db8::/32 ::/0 10.*",
		"x":      "a b *",
	}
	values := map[string]string{
		"path":   "/ /a /a/b /a/b/c /ab /b/b /b/x/c /c",
		"tenant": "t1 t2 t3 t11 u1",
		"ip":     "10.1.2.3 10.1.9.9 10.9.9.9 192.0.2.1 2001:db8::1 ::1 gateway",
		"x":      "a c",
	}
	names, found := []string{"path", "tenant", "ip", "x"}, 0
	for range 60 {
		source := "baseline: none\nlimits:\n"
		for i := range 1 + random.IntN(120) {
			var match []string
			for _, name := range names {
				if random.IntN(2) == 0 {
					match = append(match, fmt.Sprintf("%s: [%q, %q]", name, pick(patterns[name]), pick(patterns[name])))
				}
			}
			source += fmt.Sprintf("  - {name: l%d, rate: 1/s, match: {%s}}\n", i, strings.Join(match, ", "))
		}
		p := mustParse(t, source)
		var e Evaluation
		for range 100 {
			var attributes []string
			for _, name := range names {
				if random.IntN(5) > 0 {
					attributes = append(attributes, name, pick(values[name]))
				}
			}
			if err := p.Evaluate(&e, attributes, nil, 0); err != nil {
				t.Fatal(err)
			}
			want := slices.DeleteFunc(slices.Clone(p.Limits), func(l *Limit) bool { return !l.match.hold(&e.request, new([]capture)) })
			found += len(want)
			if !slices.EqualFunc(e.Applied, want, func(a Applied, l *Limit) bool { return a.Limit == l }) {
				t.Fatalf("%q meets %d limits, and a scan finds %d, in\n%s", attributes, len(e.Applied), len(want), source)
			}
		}
	}
	if found == 0 {
		t.Fatal("nothing ever matched")
	}
}

func TestHostilePatternsStayQuick(t *testing.T) {
	p := mustParse(t, `{baseline: none, limits: [{name: a, rate: 1/s, match: {path: "/`+strings.Repeat("*a/{x}/", 20)+`*b"}}]}`)
	if got := applied(t, p, 0, "path", strings.Repeat("/a", 2000)); got != "" {
		t.Fatalf("got %s", got)
	}
}
