package policy

import (
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/base/yamlfile"
)

// Sources says how an HTTP request becomes attributes. Nodes send it to their clients, so it holds
// no secret.
type Sources struct {
	TrustedProxies []netip.Prefix `json:"trusted_proxies"`
	Attributes     []Source       `json:"attributes"`
	JWT            *JWT           `json:"jwt,omitempty"`
	// MethodInBody says that some limit treats POST differently from a method that a form's _method
	// field can name, so the body must be searched for that field.
	MethodInBody bool `json:"method_in_body,omitempty"`
}

// Place is the part of an HTTP request that an attribute is read from.
type Place string

// These are the places that an attribute can come from. Form and JSON are in the body, and Claim is
// a claim of a verified JWT.
const (
	Header Place = "header"
	Query  Place = "query"
	Cookie Place = "cookie"
	Form   Place = "form"
	JSON   Place = "json"
	Claim  Place = "jwt"
)

// Source says that the attribute Name is read from the field Field in a Place of the request.
type Source struct {
	Name  string `json:"name"`
	Place Place  `json:"place"`
	Field string `json:"field"`
	// FromProxy says that the field is read only if the request comes from a trusted proxy.
	FromProxy bool `json:"from_proxy"`
}

// IsInBody reports whether the attribute is a field of the request's body.
func (s Source) IsInBody() bool { return s.Place == Form || s.Place == JSON }

// JWT says how tokens are verified. At most one of JWKSURL, JWKS, PublicKey and SecretEnv is set.
// JWKS and PublicKey hold the content of their files, and SecretEnv names an environment variable.
type JWT struct {
	JWKSURL   string `json:"jwks_url,omitempty"`
	JWKS      string `json:"jwks,omitempty"`
	PublicKey string `json:"public_key,omitempty"`
	SecretEnv string `json:"secret_env,omitempty"`
	Issuer    string `json:"issuer,omitempty"`
	Audience  string `json:"audience,omitempty"`
}

// fileRef is a file that the policy names, with the position of that name in the policy's text.
type fileRef struct {
	path         string
	line, column int
}

func (p *parser) parseFileRef(n *node, what string) *fileRef {
	path, ok := p.Text(n, what)
	if !ok {
		return nil
	}
	return &fileRef{path, n.Line, n.Column}
}

// parseSources reads trusted_proxies, attributes and jwt. It must run before the limits are read,
// since their values are hashed if their attribute is secret.
func (p *parser) parseSources(fields yamlfile.Fields) {
	s := &p.policy.Sources
	s.TrustedProxies = []netip.Prefix{}
	s.Attributes = []Source{}
	for _, n := range p.Items(fields["trusted_proxies"]) {
		text, _ := p.Text(n, "a trusted proxy")
		found := p.parseRange(n, text)
		if address, err := netip.ParseAddr(found.text); err == nil {
			found.addresses = netip.PrefixFrom(address, address.BitLen())
		}
		s.TrustedProxies = append(s.TrustedProxies, found.addresses)
		if found.addresses.Bits() == 0 {
			p.Warn(n, "list only your own proxies", "every client is a trusted proxy, and so can choose its address")
		}
	}
	for _, pair := range p.Pairs(fields["attributes"], "attributes") {
		if p.checkAttributeName(pair.Key, pair.Key.Value) {
			p.parseSource(pair.Key, pair.Value, fields["jwt"] != nil)
		}
	}
	if len(s.Attributes) > MaxAttributes-4 {
		p.Fail(fields["attributes"], "remove some", "there are more than %d attributes", MaxAttributes-4)
	}
	if fields["jwt"] != nil {
		p.parseJWT(fields["jwt"])
	}
}

// parseSource reads the declaration of one attribute. hasKeys says that the policy has a jwt
// setting.
func (p *parser) parseSource(key, n *node, hasKeys bool) {
	places := []string{string(Header), string(Query), string(Cookie), string(Form), string(JSON), string(Claim)}
	fields := p.Fields(n, "an attribute", append(places, "from", "secret", "lowercase")...)
	from := p.Choice(fields["from"], "from", "client", "proxy", "caller")
	source := Source{Name: key.Value, FromProxy: from == 1}
	fromCaller := from == 2
	for _, place := range places {
		field, ok := p.Text(fields[place], place)
		if ok && (source.Place != "" || field == "" || Place(place) == Header && strings.ContainsAny(field, " :")) {
			p.Fail(
				fields[place],
				"write one source, like {header: X-API-Key}",
				"%s has a second source, or a source whose name is invalid",
				source.Name,
			)
		} else if ok {
			source.Place = Place(place)
			source.Field = field
		}
	}
	form := spelling{secret: p.Bool(fields["secret"], "secret"), lowercase: p.Bool(fields["lowercase"], "lowercase")}
	redefinesIP := source.Name == attributeIP && source.Place == Header && source.FromProxy && form == spelling{}
	switch {
	case isBuiltIn(source.Name) && !redefinesIP:
		p.Fail(
			key,
			"choose another name; only ip can be redefined, as {header: NAME, from: proxy}",
			"%s is built in",
			source.Name,
		)
	case fromCaller && source.Place != "":
		p.Fail(
			fields["from"],
			"remove one of them",
			"from: caller says that programs send %s, so it has no %s",
			source.Name,
			source.Place,
		)
	case fromCaller:
		p.policy.fromCaller = append(p.policy.fromCaller, source.Name)
	case source.Place == "" && (form == spelling{} || source.FromProxy):
		p.Fail(key, "add one of "+strings.Join(places, ", "), "%s has no source", source.Name)
	case source.FromProxy && source.Place != Header:
		p.Fail(
			fields["from"],
			"have the proxy set a header",
			"from: proxy needs a header, since a proxy passes on the rest as the client wrote it",
		)
	case source.FromProxy && len(p.policy.Sources.TrustedProxies) == 0:
		p.Warn(
			fields["from"],
			"list your proxies in trusted_proxies",
			"%s is never taken from a request, since no proxy is trusted",
			source.Name,
		)
	case source.Place == Claim && !hasKeys:
		p.Warn(key, "add jwt: {jwks: URL}", "no key is given to verify %s with, so every JWT is refused", source.Name)
	}
	p.policy.attributes.spellings[p.policy.attributes.add(source.Name)] = form
	p.clientSupplied[source.Name] = false
	if source.Place == "" {
		return
	}
	p.policy.Sources.Attributes = append(p.policy.Sources.Attributes, source)
	p.clientSupplied[source.Name] = source.Place != Claim && !source.FromProxy && !form.secret
	if source.Name == "priority" {
		p.refuseClientSupplied(key, source.Name, "a priority")
	}
}

const trustedSources = "take it from a JWT, a lookup or a header with from: proxy, " +
	"or mark it secret: true if it is a credential"

// refuseClientSupplied records a problem if an end user can set the attribute to any value. choice
// says what the user could then choose.
func (p *parser) refuseClientSupplied(at *node, name, choice string) {
	if p.clientSupplied[name] {
		p.Fail(at, trustedSources, "%s is supplied by the client, so a client could choose %s", name, choice)
	}
}

// parseTrustedConditions reads a match that gives a better quota, and so must not depend on an
// attribute that an end user can set. choice says what the user could then choose.
func (p *parser) parseTrustedConditions(n *node, choice string) conditions {
	cs := p.parseConditions(n, "match")
	for _, c := range cs {
		p.refuseClientSupplied(n, c.name, choice)
	}
	return cs
}

// warnOfEscapes warns if an end user can avoid the limit by setting an attribute of its match or
// except.
func (p *parser) warnOfEscapes(l *Limit, n *node) {
	for _, c := range slices.Concat(l.match, l.except) {
		if p.clientSupplied[c.name] {
			p.Warn(
				n,
				trustedSources,
				"%s is supplied by the client, so a client can step out of limit %q",
				c.name,
				l.Name,
			)
		}
	}
}

func (p *parser) parseJWT(n *node) {
	fields := p.Fields(n, "jwt", "jwks", "key", "secret_env", "issuer", "audience")
	j := &JWT{}
	p.policy.Sources.JWT = j
	j.SecretEnv, _ = p.Text(fields["secret_env"], "secret_env")
	j.Issuer, _ = p.Text(fields["issuer"], "issuer")
	j.Audience, _ = p.Text(fields["audience"], "audience")
	p.policy.keyFile = p.parseFileRef(fields["key"], "key")
	p.policy.jwksFile = p.parseFileRef(fields["jwks"], "jwks")
	if ref := p.policy.jwksFile; ref != nil && strings.Contains(ref.path, "://") {
		j.JWKSURL = ref.path
		p.policy.jwksFile = nil
		u, err := url.Parse(ref.path)
		if err != nil || u.Host == "" || u.User != nil || u.Scheme != "https" && u.Scheme != "http" {
			p.Fail(
				fields["jwks"],
				"write an https:// URL with no password, or a file's path",
				"jwks is not a URL that can be fetched",
			)
		} else if u.Scheme == "http" && u.Hostname() != "localhost" && !ParseAddress(u.Hostname()).IsLoopback() {
			p.Warn(fields["jwks"], "use https://", "whoever can alter this connection can forge any token")
		}
	}
	keySources := 0
	for _, key := range []string{"jwks", "key", "secret_env"} {
		if fields[key] != nil {
			keySources++
		}
	}
	if keySources != 1 {
		p.Fail(n, "give one of jwks, key and secret_env", "jwt needs exactly one source of keys")
	}
}
