package policy

import (
	"net/netip"
	"slices"
	"strings"
	"unsafe"
)

// These are the built-in attributes, whose values are normalised.
const (
	attributeIP     = "ip"
	attributePath   = "path"
	attributeMethod = "method"
	attributeHost   = "host"
)

// attributeRegion is the attribute that a node sets to its own region.
const attributeRegion = "region"

func builtIns() []string { return []string{attributeIP, attributePath, attributeMethod, attributeHost} }

// isBuiltIn reports whether name is ip, path, method or host. IsBuiltIn covers more names.
func isBuiltIn(name string) bool { return slices.Contains(builtIns(), name) }

// attribute is the index of a name in the policy's attributeTable.
type attribute int32

// attributeTable numbers the attribute names that a policy uses, so that a request's values can be
// kept in a slice.
type attributeTable struct {
	names     []string
	spellings []spelling
	// builtIn says of each attribute whether it is built in, which saves comparing its name.
	builtIn []bool
	// captured has the attributes that a path pattern captures, such as id in /users/{id}.
	captured []attribute
	numbers  map[string]attribute
}

// add returns the number of a name, and adds the name if it is new.
func (t *attributeTable) add(name string) attribute {
	a, ok := t.numbers[name]
	if !ok {
		if t.numbers == nil {
			t.numbers = map[string]attribute{}
		}
		a = attribute(len(t.names))
		t.names = append(t.names, name)
		t.spellings = append(t.spellings, spelling{})
		t.builtIn = append(t.builtIn, isBuiltIn(name))
		t.numbers[name] = a
	}
	return a
}

// find returns the number of a name. It scans a short table, which is quicker than hashing.
func (t *attributeTable) find(name string) (attribute, bool) {
	if len(t.names) > 8 {
		a, ok := t.numbers[name]
		return a, ok
	}
	for i, known := range t.names {
		if known == name {
			return attribute(i), true
		}
	}
	return 0, false
}

// value is the normalised value of one attribute of the request being evaluated.
type value struct {
	text    string
	present bool
	isIP    bool
	// fault is set if the value is absent because it could not be read from the request's body.
	fault BodyFault
}

// request holds a request's normalised attributes. Its strings may point into its arena, so they
// are valid only until the next load.
type request struct {
	// values is indexed by attribute, and present lists the attributes that have been set.
	values  []value
	present []attribute
	rawPath string
	ip      value
	address netip.Addr
	// arena is reused for the text of values that normalising has changed.
	arena []byte
	// takesDigests says that a secret which is given as a digest is not hashed again.
	takesDigests bool
	// hasUnread is true if some value may be absent because it could not be read from the body.
	hasUnread bool
}

// load replaces the request's attributes with pairs, which alternates names and values. It
// normalises those that the policy uses, and ignores the others.
func (r *request) load(table *attributeTable, pairs []string) {
	for _, a := range r.present {
		r.values[a] = value{}
	}
	if r.hasUnread {
		clear(r.values)
		r.hasUnread = false
	}
	r.present = r.present[:0]
	r.arena = r.arena[:0]
	r.ip = value{}
	r.address = netip.Addr{}
	if len(r.values) < len(table.names) {
		r.values = make([]value, len(table.names))
	}
	for i := 0; i+1 < len(pairs); i += 2 {
		a, ok := table.find(pairs[i])
		if !ok {
			continue
		}
		text := pairs[i+1]
		if table.builtIn[a] || table.spellings[a] != (spelling{}) || text != "" && text[0] == faultMark {
			r.set(a, r.normalize(pairs[i], text, table.spellings[a]))
			continue
		}
		// Setting the fields in place is faster than copying a value that was just built.
		v := &r.values[a]
		if !v.present {
			r.present = append(r.present, a)
		}
		v.text = text
		v.present = true
		v.fault = 0
	}
}

// normalize returns the value of the named attribute that the text stands for.
func (r *request) normalize(name, text string, s spelling) value {
	v := value{text: text, present: true}
	switch name {
	case attributeMethod:
		v.text = strings.ToUpper(text)
	case attributeHost:
		v.text = strings.ToLower(text)
	case attributePath:
		r.rawPath = text
		if !isNormalPath(text) {
			v.text = r.keep(appendNormalPath(r.arena, text))
		}
	case attributeIP:
		v.text = r.loadAddress(text)
		v.isIP = true
		r.ip = v
	default:
		if fault := FaultOf(text); fault != 0 {
			r.hasUnread = true
			return value{fault: fault}
		}
		if s.lowercase {
			v.text = strings.ToLower(v.text)
		}
		if s.secret && v.text != "" && (!r.takesDigests || !isDigest(v.text)) {
			v.text = r.keep(appendDigest(r.arena, v.text))
		}
	}
	return v
}

func (r *request) set(a attribute, v value) {
	if !r.values[a].present && v.present {
		r.present = append(r.present, a)
	}
	r.values[a] = v
}

// keep stores grown, which is the arena with some bytes appended, as the new arena. It returns the
// appended bytes as a string, without copying them.
func (r *request) keep(grown []byte) string {
	added := grown[len(r.arena):]
	r.arena = grown
	return unsafe.String(unsafe.SliceData(added), len(added))
}

// loadAddress sets r.address, and returns the address in its canonical form. It returns text
// unchanged if that is not an address, such as a host name in a log.
func (r *request) loadAddress(text string) string {
	r.address = ParseAddress(text)
	if !r.address.IsValid() || r.address.Is4() && strings.Trim(text, "0123456789.") == "" {
		return text
	}
	return r.keep(r.address.AppendTo(r.arena))
}

// ParseAddress parses a client's IP address, and returns the zero Addr if text is not one. It drops
// any port, brackets, zone and IPv4-in-IPv6 mapping, each of which would otherwise give one client
// many counters.
func ParseAddress(text string) netip.Addr {
	text = strings.TrimSpace(text)
	if inner, ok := strings.CutPrefix(text, "["); ok {
		text, _, _ = strings.Cut(inner, "]")
	} else if host, port, ok := strings.Cut(text, ":"); ok && !strings.Contains(port, ":") {
		text = host
	}
	if text == "" {
		return netip.Addr{}
	}
	address, _ := netip.ParseAddr(text)
	return address.Unmap().WithZone("")
}

// Reads reports whether the policy uses the attribute. Any other attribute has no effect on it.
func (p *Policy) Reads(name string) bool {
	_, known := p.attributes.find(name)
	return known
}

// IsSecret reports whether the attribute is declared secret, so that its values are hashed and must
// not be shown.
func (p *Policy) IsSecret(name string) bool {
	a, known := p.attributes.find(name)
	return known && p.attributes.spellings[a].secret
}

// IsBuiltIn reports whether Weir itself sets the attribute on requests through the gateway: ip,
// path, method, host, region or route.
func IsBuiltIn(name string) bool {
	return isBuiltIn(name) || name == attributeRegion || name == "route"
}
