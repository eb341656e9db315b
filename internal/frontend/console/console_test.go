package console

import (
	"fmt"
	"io/fs"
	"maps"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func scripts(t *testing.T) map[string]string {
	all := map[string]string{}
	if err := fs.WalkDir(web, "web", func(path string, entry fs.DirEntry, err error) error {
		if content, _ := web.ReadFile(path); strings.HasSuffix(entry.Name(), ".js") {
			all[path] = string(content)
		}
		return err
	}); err != nil {
		t.Fatal(err)
	}
	return all
}

func TestEveryTextHasItsChinese(t *testing.T) {
	all, chinese := scripts(t), map[string]string{}
	for _, entry := range regexp.MustCompile(`(?m)^  '(.+)':\s+'(.+)',$`).FindAllStringSubmatch(all["web/zh.js"], -1) {
		chinese[entry[1]] = entry[2]
	}
	places := func(text string) []string {
		return slices.Sorted(slices.Values(regexp.MustCompile(`\{\w+\}`).FindAllString(text, -1)))
	}
	unused := maps.Clone(chinese)
	for path, script := range all {
		for _, call := range regexp.MustCompile(`\bt\(\s*(?:'([^']+)')?`).FindAllStringSubmatch(script, -1) {
			delete(unused, call[1])
			if chinese[call[1]] == "" || !slices.Equal(places(call[1]), places(chinese[call[1]])) {
				t.Errorf("%s: %q is %q", path, call[0], chinese[call[1]])
			}
		}
	}
	if len(unused) > 0 || len(chinese) < 100 {
		t.Errorf("of %d, these are unused: %v", len(chinese), unused)
	}
}

func TestFilesAreServedUnderThePolicy(t *testing.T) {
	mux := http.NewServeMux()
	Register(mux)
	for path, want := range map[string]string{
		"/": "200 text/html", "/console/pages/audit.js": "200 text/javascript", "/console/style.css": "200 text/css",
		"/console/": "302 ", "/console/pages": "404 text/plain", "/console/..%2fconsole.go": "404 text/plain",
	} {
		w := httptest.NewRecorder()
		mux.ServeHTTP(w, httptest.NewRequest(http.MethodGet, path, nil))
		if got := fmt.Sprint(w.Code, " ", w.Header().Get("Content-Type")); !strings.HasPrefix(got, want) || w.Code == http.StatusOK && w.Header().Get("Content-Security-Policy") != securityPolicy {
			t.Errorf("%s: got %s, %v", path, got, w.Header())
		}
	}
}
