package llm

import (
	"cmp"
	"encoding/json"
	"net/http"
	"strconv"
	"time"

	"github.com/weirhq/weir/internal/base/httperr"
)

// LongestRetry is the longest wait for which a provider's SDK is told to retry by itself.
const LongestRetry = time.Minute

// SendError writes a problem as a complete HTTP response, in the error format of Anthropic if
// asAnthropic is true and otherwise of OpenAI. It sets the headers that tell the providers' SDKs
// whether and when to retry.
func SendError(w http.ResponseWriter, r httperr.Problem, asAnthropic bool) {
	header := w.Header()
	header.Set("Content-Type", "application/json")
	header.Set("Cache-Control", "no-store")
	header.Set("X-Should-Retry", strconv.FormatBool(r.RetryAfter > 0 && r.RetryAfter <= LongestRetry))
	if r.RetryAfter > 0 {
		header.Set("Retry-After", strconv.FormatInt(int64((r.RetryAfter+time.Second-1)/time.Second), 10))
		header.Set("Retry-After-Ms", strconv.FormatInt(int64((r.RetryAfter+time.Millisecond-1)/time.Millisecond), 10))
	}
	if r.Status == http.StatusUnauthorized {
		header.Set("WWW-Authenticate", "Bearer")
	}
	body := ErrorBody(r, asAnthropic)
	header.Set("Content-Length", strconv.Itoa(len(body)))
	w.WriteHeader(r.Status)
	_, _ = w.Write(body) // a client that has disconnected needs no response
}

// ErrorBody returns the JSON body that SendError writes for the problem.
func ErrorBody(r httperr.Problem, asAnthropic bool) []byte {
	type object = map[string]any
	body := object{
		"error": object{
			"message": r.Detail,
			"type":    errorType(r, false),
			"param":   orNull(r.Param),
			"code":    orNull(r.Code),
		},
	}
	if asAnthropic {
		body = object{"type": "error", "error": object{"type": errorType(r, true), "message": r.Detail}}
	}
	text, _ := json.Marshal(body) // these types always encode
	return append(text, '\n')
}

// errorType returns the provider's name for the kind of error that has the problem's status.
func errorType(r httperr.Problem, asAnthropic bool) string {
	kinds := map[int]string{
		http.StatusUnauthorized:    "authentication_error",
		http.StatusForbidden:       "permission_error",
		http.StatusTooManyRequests: "rate_limit_error",
	}
	failure := "server_error"
	if asAnthropic {
		kinds[http.StatusNotFound] = "not_found_error"
		kinds[http.StatusRequestEntityTooLarge] = "request_too_large"
		kinds[http.StatusServiceUnavailable] = "overloaded_error"
		failure = "api_error"
	}
	if r.Status >= http.StatusInternalServerError {
		return cmp.Or(kinds[r.Status], failure)
	}
	return cmp.Or(kinds[r.Status], "invalid_request_error")
}

func orNull(text string) any {
	if text == "" {
		return nil
	}
	return text
}
