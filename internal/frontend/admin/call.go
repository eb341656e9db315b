package admin

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/base/utf8text"
	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	maxBodySize = 8 << 20
	// maxPolicyBodySize allows for a policy that has grown through JSON's escapes.
	maxPolicyBodySize = 3 * yamlfile.MaxSize
	// maxPageSize is the most items that one page of a list may have.
	maxPageSize = 1000
	// maxReasonSize bounds the reason for an action on a queue, in bytes.
	maxReasonSize = 1000
	// largestNumber is the largest whole number that JavaScript holds exactly.
	largestNumber = 1<<53 - 1
)

// call is an authorized request. Its methods read the request's parameters, and keep the first
// mistake that they find in err. So a handler can read all parameters, and then check once.
type call struct {
	*http.Request
	w     http.ResponseWriter
	actor control.Actor
	err   error
}

// refuse records a mistake in the request, unless one is recorded already.
func (c *call) refuse(status int, format string, args ...any) {
	if c.err == nil {
		c.err = problemf(status, format, args...)
	}
}

// body reads the whole body, which may have up to most bytes.
func (c *call) body(most int64) []byte {
	var content []byte
	err := error(&http.MaxBytesError{})
	if c.ContentLength <= most {
		content, err = io.ReadAll(http.MaxBytesReader(c.w, c.Body, most))
	}
	if errors.As(err, new(*http.MaxBytesError)) {
		c.refuse(http.StatusRequestEntityTooLarge, "the body is larger than %d MiB", most>>20)
	} else if err != nil {
		c.refuse(http.StatusBadRequest, "the body could not be read: %v", err)
	}
	return content
}

// decode reads a JSON body of up to most bytes. An empty body counts as an empty object. Unknown
// keys are a mistake, except in calls by nodes, which may run a later release.
func decode[T any](c *call, most int64) (value T) {
	content := bytes.TrimSpace(utf8text.TrimBOM(c.body(most)))
	if len(content) == 0 || c.err != nil {
		return value
	}
	decoder := json.NewDecoder(bytes.NewReader(content))
	if !strings.HasPrefix(c.URL.Path, "/v1/fleet/") {
		decoder.DisallowUnknownFields()
	}
	err := decoder.Decode(&value)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		c.refuse(http.StatusBadRequest, "%s cannot be a JSON %s", cmp.Or(wrong.Field, "the body"), wrong.Value)
	} else if err != nil {
		c.refuse(http.StatusBadRequest, "the body is not valid: %.200s", strings.TrimPrefix(err.Error(), "json: "))
	} else if decoder.InputOffset() < int64(len(content)) {
		c.refuse(http.StatusBadRequest, "the body goes on after its JSON object")
	}
	return value
}

// number parses text, the value of the parameter name, as a whole number within a range.
func (c *call) number(name, text string, least, most int64) int64 {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < least || n > most {
		c.refuse(http.StatusBadRequest, "%s must be a whole number from %d to %d, not %.64q", name, least, most, text)
	}
	return n
}

// id returns the path parameter called name, which must be a positive number.
func (c *call) id(name string) int64 { return c.number(name, c.PathValue(name), 1, largestNumber) }

// allowParams refuses any query parameter but those named, since a misspelled filter would
// otherwise go unnoticed.
func (c *call) allowParams(names ...string) {
	for name := range c.URL.Query() {
		if !slices.Contains(names, name) {
			c.refuse(http.StatusBadRequest, "unknown parameter %.64q; %s", name, yamlfile.Suggest(name, names))
		}
	}
}

// text returns a query parameter, or "" if it is missing.
func (c *call) text(name string) string { return c.URL.Query().Get(name) }

// count returns a query parameter that is a whole number, or 0 if it is missing.
func (c *call) count(name string) int64 {
	return c.number(name, cmp.Or(c.text(name), "0"), 0, largestNumber)
}

// limit returns the size of the page that the caller asks for, by default 100.
func (c *call) limit() int {
	return int(c.number("limit", cmp.Or(c.text("limit"), "100"), 1, maxPageSize))
}

// flag returns a query parameter that is true or false, by default false.
func (c *call) flag(name string) bool {
	on, err := strconv.ParseBool(cmp.Or(c.text(name), "false"))
	if err != nil {
		c.refuse(http.StatusBadRequest, "%s must be true or false", name)
	}
	return on
}

// instant returns a query parameter that is an RFC 3339 time, or zero if it is missing.
func (c *call) instant(name string) (t time.Time) {
	text := c.text(name)
	if text != "" && t.UnmarshalText([]byte(text)) != nil {
		c.refuse(http.StatusBadRequest, "%s must be a time like 2027-01-15T09:00:00Z", name)
	}
	return t
}

// decisionID returns the decision's ID in the path.
func (c *call) decisionID() decision.ID {
	id, err := decision.ParseID(c.PathValue("id"))
	if err != nil {
		c.refuse(http.StatusBadRequest, "%v", err)
	}
	return id
}

// span returns a query parameter that is a length of time such as 7d, or 0 if it is missing.
func (c *call) span(name string) (span time.Duration) {
	if text := c.text(name); text != "" {
		var err error
		span, err = policy.ParseSpan(text)
		if err != nil {
			c.refuse(http.StatusBadRequest, "%s must be a length of time like 15min, 6h or 7d", name)
		}
	}
	return span
}

func (c *call) checkReason(reason string) {
	if len(reason) > maxReasonSize {
		c.refuse(http.StatusBadRequest, "the reason is longer than %d bytes", maxReasonSize)
	}
}
