package config

import (
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// IsFinal reports whether a response with the given status ends a job. It does if the status shows
// that the upstream processed the request and decided on it, or if FinalStatuses lists it. Any
// other status may come from a proxy or a bad deploy, and counts as a failed attempt.
func (q *Queue) IsFinal(status int) bool {
	switch status {
	case http.StatusNotModified, http.StatusBadRequest, http.StatusPaymentRequired, http.StatusConflict,
		http.StatusGone, http.StatusPreconditionFailed, http.StatusUnprocessableEntity:
		return true
	}
	code := strconv.Itoa(status)
	class := code[:1] + "xx"
	return class == "2xx" || slices.Contains(q.FinalStatuses, code) || slices.Contains(q.FinalStatuses, class)
}

var finalStatusPattern = regexp.MustCompile(`^[2-5]([0-9][0-9]|xx)$`)

func (p *parser) parseFinalStatuses(n *node) (statuses []string) {
	for _, item := range p.Items(n) {
		text, ok := p.Text(item, "a status")
		status := strings.ToLower(text)
		if ok && !finalStatusPattern.MatchString(status) {
			p.Fail(item, "write it like [404, 3xx]", "%.64q is not a status from 200 to 599, or a class of them", text)
		}
		statuses = append(statuses, status)
	}
	return statuses
}
