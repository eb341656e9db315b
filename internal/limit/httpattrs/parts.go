package httpattrs

import (
	"net/http"
	"net/url"
	"strings"

	"github.com/weirhq/weir/internal/limit/policy"
)

// requestParts finds fields in one request, and reads its body at most once.
type requestParts struct {
	*http.Request
	// claims is the JSON of the request's verified token, or nil.
	claims []byte
	// body is nil until a field is looked for in the body.
	body *body
}

// value returns an attribute's value, or "" if it is absent. If the body cannot be read, it returns
// the Value of a policy.BodyFault and no error, since perhaps no limit needs the field.
func (p *requestParts) value(s policy.Source) (string, error) {
	if !s.IsInBody() {
		return singleValue(s, p.values(s))
	}
	if p.body == nil {
		p.body = readBody(p.Request)
	}
	var inQuery []string
	if s.Place == policy.Form {
		// Most frameworks take a form's field from the query too.
		query := field{name: s.Field}
		query.readURLEncoded(p.URL.RawQuery)
		if query.isNotPlain {
			return policy.FieldNotPlain.Value(), nil
		}
		inQuery = query.values
	}
	value, fault := p.body.value(s, inQuery)
	if fault != 0 {
		return fault.Value(), nil
	}
	return value, nil
}

// values returns every value that a backend could take for a field outside the body.
func (p *requestParts) values(s policy.Source) (values []string) {
	switch s.Place {
	case policy.Header:
		for _, value := range p.Header.Values(s.Field) {
			if token, ok := cutBearer(value); ok && strings.EqualFold(s.Field, "Authorization") {
				value = token
			}
			values = append(values, value)
		}
	case policy.Cookie:
		// Parse the header here, since net/http drops some cookies that other servers accept.
		for pair := range strings.SplitSeq(strings.Join(p.Header["Cookie"], ";"), ";") {
			if name, value, _ := strings.Cut(pair, "="); strings.TrimSpace(name) == s.Field {
				values = append(values, unescape(strings.Trim(value, "\" \t"), url.PathUnescape))
			}
		}
	case policy.Query:
		return queryValues(p.URL.RawQuery, s.Field)
	case policy.Claim:
		claim := field{name: s.Field, isSigned: true}
		claim.readJSON(p.claims, func(a, b string) bool { return a == b })
		return claim.values
	}
	return values
}

// cutBearer returns the token of an Authorization header, and whether its scheme is Bearer.
func cutBearer(header string) (token string, ok bool) {
	scheme, token, _ := strings.Cut(strings.TrimSpace(strings.ReplaceAll(header, "\t", " ")), " ")
	return strings.TrimSpace(token), strings.EqualFold(scheme, "Bearer")
}

// queryValues returns the values of a field in a query. It includes the pairs that url.ParseQuery
// drops but other parsers accept: those with a semicolon or an invalid escape.
func queryValues(query, field string) (values []string) {
	for pair := range strings.SplitSeq(query, "&") {
		if name, value, _ := strings.Cut(pair, "="); unescape(name, url.QueryUnescape) == field {
			values = append(values, unescape(value, url.QueryUnescape))
		}
	}
	return values
}

// unescape decodes text with the given function, or returns text unchanged if it has an invalid
// escape.
func unescape(text string, with func(string) (string, error)) string {
	if plain, err := with(text); err == nil {
		return plain
	}
	return text
}
