package admin

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/base/utf8text"
	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/control"
)

const (
	maxBodySize = 8 << 20
	// A policy grows when JSON escapes it.
	maxPolicyBodySize = 3 * yamlfile.MaxSize
	longestPage       = 1000
)

// call is a request from someone who may make it. Its readers note their first fault in err.
type call struct {
	*http.Request
	w     http.ResponseWriter
	actor control.Actor
	err   error
}

func (c *call) refuse(status int, format string, args ...any) {
	c.err = cmp.Or(c.err, error(&control.Refusal{Status: status, Detail: fmt.Sprintf(format, args...)}))
}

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

// decode takes an empty body as an empty object. Only what nodes send may have unknown keys.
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

func (c *call) number(name, text string, least, most int64) int64 {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < least || n > most {
		c.refuse(http.StatusBadRequest, "%s must be a whole number from %d to %d, not %.64q", name, least, most, text)
	}
	return n
}

const largestNumber = 1<<53 - 1

func (c *call) id(name string) int64 { return c.number(name, c.PathValue(name), 1, largestNumber) }

// takes refuses other parameters, since a misspelled filter would pass unseen.
func (c *call) takes(names ...string) {
	for name := range c.URL.Query() {
		if !slices.Contains(names, name) {
			c.refuse(http.StatusBadRequest, "unknown parameter %.64q; %s", name, yamlfile.Suggest(name, names))
		}
	}
}

func (c *call) text(name string) string { return c.URL.Query().Get(name) }

func (c *call) count(name string) int64 {
	return c.number(name, cmp.Or(c.text(name), "0"), 0, largestNumber)
}

func (c *call) limit() int {
	return int(c.number("limit", cmp.Or(c.text("limit"), "100"), 1, longestPage))
}

func (c *call) flag(name string) bool {
	on, err := strconv.ParseBool(cmp.Or(c.text(name), "false"))
	if err != nil {
		c.refuse(http.StatusBadRequest, "%s must be true or false", name)
	}
	return on
}

func (c *call) instant(name string) (t time.Time) {
	if text := c.text(name); text != "" && t.UnmarshalText([]byte(text)) != nil {
		c.refuse(http.StatusBadRequest, "%s must be a time like 2027-01-15T09:00:00Z", name)
	}
	return t
}
