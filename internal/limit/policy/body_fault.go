package policy

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"

	"github.com/weirhq/weir/internal/base/httperr"
)

// BodyFault says why a field of a request's body has no value that can be relied on. The zero value
// means no fault.
//
// The code that reads a body does not know which limits apply, and may run in another process. So
// it sets the attribute to the fault's Value, and Evaluate refuses the request only if a limit that
// applies needs that attribute. For all other purposes the attribute is absent.
type BodyFault uint8

// These are the faults. Those that start with Body concern the whole body, and those that start
// with Field concern one field. bodyFaults has the message for each.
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

// bodyFaults has the marker value, the HTTP status and the message of each BodyFault. The marker
// values pass between nodes and their clients, so they must never change.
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

// Value returns the marker that stands for the fault in place of an attribute's value.
func (f BodyFault) Value() string { return bodyFaults[f].value }

// faultMark is the first byte of every BodyFault's Value.
const faultMark = 0

// FaultOf returns the fault that an attribute's value stands for, or 0 if it is a real value.
func FaultOf(value string) BodyFault {
	if value == "" || value[0] != faultMark {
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

// unreadField is an attribute that has no value because of a BodyFault. The zero value means no
// such attribute.
type unreadField struct {
	// from is the attribute that the body should have supplied. For a column of the lookup, that is
	// the lookup's key.
	from  attribute
	fault BodyFault
}

// unreadError returns the httperr.Problem that refuses a request because of the unreadable field.
func (p *Policy) unreadError(u unreadField) error {
	field := p.attributes.names[u.from]
	if i := slices.IndexFunc(p.Sources.Attributes, func(s Source) bool { return s.Name == field }); i >= 0 {
		field = p.Sources.Attributes[i].Field
	}
	about := bodyFaults[u.fault]
	detail := fmt.Sprintf("this request is limited by the field %.64q of its body, and %s", field, about.words)
	return httperr.New(about.status, detail)
}

// unreadOf returns the unreadable field that leaves the attribute without a value, or the zero
// unreadField if there is none.
func (e *Evaluation) unreadOf(a attribute) unreadField {
	if e.unreadKey.fault != 0 && slices.Contains(e.unreadRows.columns, a) {
		return e.unreadKey
	}
	if fault := e.request.values[a].fault; fault != 0 {
		return unreadField{a, fault}
	}
	return unreadField{}
}

// mayHold reports whether the conditions could hold for some values of the unreadable fields, and
// returns one such field that they depend on. It appends the path's captures to e.captures.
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

// mayMeet is like mayHold, but discards any segments that the conditions capture.
func (e *Evaluation) mayMeet(cs conditions) (dependsOn unreadField, may bool) {
	own := len(e.captures)
	dependsOn, may = e.mayHold(cs)
	e.captures = e.captures[:own]
	return dependsOn, may
}

// neededBy returns an unreadable field that decides whether the limit applies, or to which counter,
// or with what quota. It returns the zero unreadField if the limit depends on no such field.
func (p *Policy) neededBy(e *Evaluation, l *Limit, match conditions, now int64) unreadField {
	e.captures = e.captures[:0]
	needed, may := e.mayHold(match)
	// The default baseline never refuses a request for an unreadable field. It counts by the
	// client's address instead.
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

// neededForQuota returns an unreadable field that decides whether a row's quota or an override
// applies, since either may be lower than the limit's own quota. Guarantees and reserves are
// ignored, since they only ever give more.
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
