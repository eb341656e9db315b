// Package console is the web console: static files that call the admin API.
package console

import (
	"bytes"
	"embed"
	"fmt"
	"net/http"
	"path/filepath"
	"time"

	"github.com/cespare/xxhash/v2"
)

//go:embed web
var web embed.FS

// path is where the console's files are. Its page is at the root.
const path = "/console/"

// securityPolicy lets the page load only its own files, and lets no text become markup or script.
const securityPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

// Register adds its routes, which need no token, since the files hold no data.
func Register(mux *http.ServeMux) {
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, r *http.Request) { serve(w, r, "index.html") })
	mux.HandleFunc("GET "+path+"{file...}", func(w http.ResponseWriter, r *http.Request) {
		if file := r.PathValue("file"); file == "" {
			// A relative address holds behind a proxy that adds a prefix.
			w.Header().Set("Location", "../")
			w.WriteHeader(http.StatusFound)
		} else {
			serve(w, r, file)
		}
	})
}

func serve(w http.ResponseWriter, r *http.Request, name string) {
	content, err := web.ReadFile("web/" + name)
	if err != nil {
		http.NotFound(w, r)
		return
	}
	h := w.Header()
	// The system's own table of types is wrong about scripts on some machines.
	h.Set(
		"Content-Type",
		map[string]string{".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}[filepath.Ext(name)]+"; charset=utf-8",
	)
	h.Set("Content-Security-Policy", securityPolicy)
	h.Set("X-Content-Type-Options", "nosniff")
	h.Set("Referrer-Policy", "no-referrer")
	h.Set("Cross-Origin-Opener-Policy", "same-origin")
	h.Set("Cache-Control", "no-cache")
	h.Set("ETag", fmt.Sprintf(`"%x"`, xxhash.Sum64(content)))
	http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(content))
}
