package gateway

import (
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/pack"
	"github.com/weirhq/weir/internal/policy"
)

// caller scopes an Idempotency-Key. It has the best that is known of who sends a
// request, and leaves out what may change before a retry. Stored keys depend on it.
func (x *exchange) caller() string {
	p, _ := x.Policy.Engine.Policy()
	var names []string
	isKnown, hasClaim := false, false
	for _, source := range x.extractor.Sources() {
		if name := source.Name; name != "ip" && name != "priority" && x.attribute(name) != "" {
			names, hasClaim = append(names, name), hasClaim || source.Place == policy.Claim
			isKnown = isKnown || hasClaim || name == "user" || name == "tenant" || p.IsSecret(name) || slices.Contains(x.route.Require, name)
		}
	}
	slices.Sort(names)
	var text []byte
	for _, name := range slices.Compact(names) {
		text = pack.Text(pack.Text(text, name), x.attribute(name))
	}
	add := func(headers ...string) {
		for _, name := range headers {
			if values := x.in.Header[name]; values != nil {
				text, isKnown = pack.Text(pack.Text(text, name), strings.Join(values, "\n")), true
			}
		}
	}
	// A JWT is renewed, and its claims stay.
	if !hasClaim {
		add(x.route.Queue.Credentials...)
	}
	if !isKnown {
		add("Cookie")
	}
	if !isKnown {
		text = pack.Text(pack.Text(text, "ip"), x.attribute("ip"))
	}
	return string(text)
}

func (x *exchange) attribute(name string) (value string) {
	for pair := range slices.Chunk(x.call.Attributes, 2) {
		if pair[0] == name {
			value = pair[1]
		}
	}
	return value
}
