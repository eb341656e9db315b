package policy

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"

	"github.com/weirhq/weir/internal/base/httperr"
)

// BodyFault says why a field of a request's body has no value that can be relied on.
// The zero value is no fault.
//
// Whoever reads a body does not know which limits apply, and may be in another process.
// So it gives the attribute the fault's Value, and Evaluate refuses the request only if
// a limit that applies needs that attribute. To all else the attribute is absent.
type BodyFault uint8

// The faults.
const (
	BodyTooLarge BodyFault = iota + 1
	BodyCompressed
	BodyCharset
	BodyType
	BodyMalformed
	BodyNotSent
	BodyCutShort
	FieldNotPlain
	FieldTwice
	FieldNotText
)

// bodyFaults is by BodyFault. The values pass between nodes and their clients, so they never change.
var bodyFaults = [...]struct {
	value  string
	status int
	words  string
}{
	BodyTooLarge:   {"\x00body too large", http.StatusRequestEntityTooLarge, "the body is larger than 64 KiB"},
	BodyCompressed: {"\x00body compressed", http.StatusUnsupportedMediaType, "the body has a Content-Encoding"},
	BodyCharset:    {"\x00body charset", http.StatusUnsupportedMediaType, "the body's charset is not UTF-8"},
	BodyType: {
		"\x00body type",
		http.StatusUnsupportedMediaType,
		"the body's Content-Type is not that of JSON or a form",
	},
	BodyMalformed: {
		"\x00body malformed",
		http.StatusUnsupportedMediaType,
		"the body is not one well-formed JSON object or form",
	},
	BodyNotSent: {
		"\x00body not sent",
		http.StatusUnsupportedMediaType,
		"the proxy did not send the body to the rate limiter",
	},
	BodyCutShort: {"\x00body cut short", http.StatusBadRequest, "the body did not arrive whole"},
	FieldNotPlain: {
		"\x00field not plain",
		http.StatusUnsupportedMediaType,
		"that field is a list, an object or encoded, and not one plain value",
	},
	FieldTwice: {"\x00field twice", http.StatusBadRequest, "that field is given twice, with different values"},
	FieldNotText: {
		"\x00field not text",
		http.StatusBadRequest,
		"that field is longer than 4 KiB, or is not valid UTF-8",
	},
}

// Value is the text that stands for the fault in place of an attribute's value.
func (f BodyFault) Value() string { return bodyFaults[f].value }

// FaultOf returns the fault that an attribute's value stands for, or 0 if it is a real value.
func FaultOf(value string) BodyFault {
	if value == "" || value[0] != 0 {
		return 0
	}
	return faultNamed(value)
}

func faultNamed(value string) BodyFault {
	for fault := range bodyFaults {
		if bodyFaults[fault].value == value {
			return BodyFault(fault)
		}
	}
	return 0
}

// unreadField is an attribute that has no value because of a fault. The zero value is none.
type unreadField struct {
	// from is the attribute that the body was to give, also where a lookup's column depends on it.
	from  attribute
	fault BodyFault
}

func (p *Policy) unreadError(u unreadField) error {
	field := p.attributes.names[u.from]
	if i := slices.IndexFunc(p.Sources.Attributes, func(s Source) bool { return s.Name == field }); i >= 0 {
		field = p.Sources.Attributes[i].Field
	}
	about := bodyFaults[u.fault]
	detail := fmt.Sprintf("this request is limited by the field %.64q of its body, and %s", field, about.words)
	return httperr.New(about.status, detail)
}

// unreadOf returns why the attribute has no value, if that is a body's fault.
func (e *Evaluation) unreadOf(a attribute) unreadField {
	if e.unreadKey.fault != 0 && slices.Contains(e.unreadRows.columns, a) {
		return e.unreadKey
	}
	if fault := e.request.values[a].fault; fault != 0 {
		return unreadField{a, fault}
	}
	return unreadField{}
}

// mayHold reports whether the conditions could hold, whatever the unread fields have, and
// returns one such field that they depend on. It appends the path's captures.
func (e *Evaluation) mayHold(cs conditions) (dependsOn unreadField, may bool) {
	for i := range cs {
		if u := e.unreadOf(cs[i].attribute); u.fault != 0 {
			dependsOn = u
		} else if !cs[i].holds(&e.request, &e.captures) {
			return unreadField{}, false
		}
	}
	return dependsOn, true
}

// mayMeet is mayHold for conditions that add no captures.
func (e *Evaluation) mayMeet(cs conditions) (dependsOn unreadField, may bool) {
	own := len(e.captures)
	dependsOn, may = e.mayHold(cs)
	e.captures = e.captures[:own]
	return dependsOn, may
}

// neededBy returns an unread field that decides whether the limit applies, or to which
// counter, or with what quota. It returns none if the limit can be judged without them.
func (p *Policy) neededBy(e *Evaluation, l *Limit, match conditions, now int64) unreadField {
	e.captures = e.captures[:0]
	needed, may := e.mayHold(match)
	// The default baseline never refuses for an unread field: it falls back on the address.
	if !may || l.implied || !l.holds(now) {
		return unreadField{}
	}
	if len(l.except) > 0 {
		dependsOn, isExcepted := e.mayMeet(l.except)
		if isExcepted && dependsOn.fault == 0 {
			return unreadField{}
		}
		needed = cmp.Or(needed, dependsOn)
	}
	for _, a := range l.per {
		u := e.unreadOf(a)
		if u.fault == 0 && l.ifMissing == skipLimit && e.request.values[a].text == "" && !match.capture(a) {
			return unreadField{}
		}
		needed = cmp.Or(needed, u)
	}
	needed = cmp.Or(needed, e.neededForQuota(l))
	if needed.fault != 0 && len(p.Exemptions) > 0 && p.exemptionFor(e, l, now) != nil {
		return unreadField{}
	}
	return needed
}

// neededForQuota looks at a row's own quota and at the overrides, since either may be
// lower than the limit's. A guarantee or a reserve only ever gives more.
func (e *Evaluation) neededForQuota(l *Limit) unreadField {
	if e.unreadKey.fault != 0 && e.unreadRows.quotas[l.Name] != nil {
		return e.unreadKey
	}
	for i := range l.overrides {
		if dependsOn, may := e.mayMeet(l.overrides[i].match); may {
			return dependsOn
		}
	}
	return unreadField{}
}
