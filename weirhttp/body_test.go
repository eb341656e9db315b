package weirhttp

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/testenv"
)

func TestALoginLimitCannotBeEscapedByItsBody(t *testing.T) {
	const (
		source = "attributes: {user: {json: username}}\nlimits: [{name: logins, match: {path: /login}, per: user, rate: 5/h}]"
		login  = `{"username": "ann"}`
	)
	padded := login + strings.Repeat(" ", 64<<10)
	var zipped bytes.Buffer
	zipper := gzip.NewWriter(&zipped)
	must(io.WriteString(zipper, login))
	testenv.Equal(t, "zipping", zipper.Close(), nil)

	bothWays(t, source, func(t *testing.T, l *weir.Limiter) {
		handler := limited(l, func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, must(io.Copy(io.Discard, r.Body))) })
		send := func(path, body string, headers ...string) int {
			return post(t.Context(), handler, path, body, append([]string{"Content-Type", "application/json"}, headers...)...).Code
		}
		tooLarge := post(t.Context(), handler, "/login", padded)
		testenv.Equal(t, "padded", tooLarge.Code, http.StatusRequestEntityTooLarge)
		testenv.Equal(t, tooLarge.Body.String(), strings.Contains(tooLarge.Body.String(), `the field \"username\" of its body, and the body is larger than 64 KiB`), true)
		for range 6 {
			testenv.Equal(t, "compressed", send("/login", zipped.String(), "Content-Encoding", "gzip"), http.StatusUnsupportedMediaType)
		}
		testenv.Equal(t, "UTF-16", send("/login", login, "Content-Type", "application/json; charset=utf-16"), http.StatusUnsupportedMediaType)
		testenv.Equal(t, "a list", send("/login", `{"username": ["ann"]}`), http.StatusUnsupportedMediaType)
		testenv.Equal(t, "two names", send("/login", `{"username": "bob", "username": "ann"}`), http.StatusBadRequest)
		testenv.Equal(t, "the address's counter is untouched", send("/login", "{}"), http.StatusOK)

		for range 5 {
			testenv.Equal(t, "as a form", post(t.Context(), handler, "/login", "username=ann").Code, http.StatusOK)
		}
		testenv.Equal(t, "the sixth try", send("/login", login), http.StatusTooManyRequests)
		testenv.Equal(t, "an upload elsewhere", post(t.Context(), handler, "/upload", padded).Body.String(), fmt.Sprint(len(padded)))

		amended := Middleware(l, Options{Amend: func(_ *http.Request, request *weir.Request) {
			request.Attrs = append(request.Attrs, "user", "ann")
		}})(http.HandlerFunc(nothing))
		testenv.Equal(t, "where the program knows the user", post(t.Context(), amended, "/login", padded).Code, http.StatusTooManyRequests)
	})
}
