package policy

import (
	"net/netip"
	"slices"
	"strings"
	"unsafe"
)

// The attributes that are normalised.
const (
	attributeIP     = "ip"
	attributePath   = "path"
	attributeMethod = "method"
	attributeHost   = "host"
)

// attributeRegion is set by the node.
const attributeRegion = "region"

func builtIns() []string { return []string{attributeIP, attributePath, attributeMethod, attributeHost} }

func isBuiltIn(name string) bool { return slices.Contains(builtIns(), name) }

// attribute numbers a name that the policy uses.
type attribute int32

type attributeTable struct {
	names     []string
	spellings []spelling
	// captured has those that a path's pattern names.
	captured []attribute
	numbers  map[string]attribute
}

func (t *attributeTable) add(name string) attribute {
	a, ok := t.numbers[name]
	if !ok {
		if t.numbers == nil {
			t.numbers = map[string]attribute{}
		}
		a = attribute(len(t.names))
		t.names = append(t.names, name)
		t.spellings = append(t.spellings, spelling{})
		t.numbers[name] = a
	}
	return a
}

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

// value is an attribute of the request in hand.
type value struct {
	text    string
	present bool
	isIP    bool
	// fault says why a value that is not present could not be read.
	fault BodyFault
}

// request holds normalised attributes. Its texts may point into its arena, so
// they last only until the next load.
type request struct {
	values  []value
	present []attribute
	rawPath string
	ip      value
	address netip.Addr
	arena   []byte
	// takesDigests leaves alone a secret that is written as its digest.
	takesDigests bool
	// hasUnread says that some value may have a fault.
	hasUnread bool
}

// load takes names and values in turn, and keeps those that the policy uses.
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
		v := value{text: pairs[i+1], present: true}
		switch pairs[i] {
		case attributeMethod:
			v.text = strings.ToUpper(v.text)
		case attributeHost:
			v.text = strings.ToLower(v.text)
		case attributePath:
			r.rawPath = v.text
			if !isNormalPath(v.text) {
				v.text = r.keep(appendNormalPath(r.arena, v.text))
			}
		case attributeIP:
			v.text = r.loadAddress(v.text)
			v.isIP = true
			r.ip = v
		default:
			if fault := FaultOf(v.text); fault != 0 {
				v = value{fault: fault}
				r.hasUnread = true
				break
			}
			if table.spellings[a].lowercase {
				v.text = strings.ToLower(v.text)
			}
			if table.spellings[a].secret && v.text != "" && (!r.takesDigests || !isDigest(v.text)) {
				v.text = r.keep(appendDigest(r.arena, v.text))
			}
		}
		r.set(a, v)
	}
}

func (r *request) set(a attribute, v value) {
	if !r.values[a].present && v.present {
		r.present = append(r.present, a)
	}
	r.values[a] = v
}

// keep returns what was appended to the arena, without copying it.
func (r *request) keep(grown []byte) string {
	added := grown[len(r.arena):]
	r.arena = grown
	return unsafe.String(unsafe.SliceData(added), len(added))
}

// loadAddress leaves alone a text that is no address, such as a log's host name.
func (r *request) loadAddress(text string) string {
	r.address = ParseAddress(text)
	if !r.address.IsValid() || r.address.Is4() && strings.Trim(text, "0123456789.") == "" {
		return text
	}
	return r.keep(r.address.AppendTo(r.arena))
}

// ParseAddress drops a port, brackets and a zone, each of which would otherwise
// give one client many counters.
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

// Reads reports whether an attribute can make any difference.
func (p *Policy) Reads(name string) bool {
	_, known := p.attributes.find(name)
	return known
}

// IsSecret reports whether an attribute's values must not be shown.
func (p *Policy) IsSecret(name string) bool {
	a, known := p.attributes.find(name)
	return known && p.attributes.spellings[a].secret
}

// IsBuiltIn reports whether every request through the gateway has the attribute.
func IsBuiltIn(name string) bool {
	return isBuiltIn(name) || name == attributeRegion || name == "route"
}
