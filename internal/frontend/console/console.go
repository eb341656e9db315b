// Package console serves the web console, whose static files call the admin API from the browser.
//
// The files are in web/, and are embedded and served as they are, with no build step. web/main.js is
// the entry point, web/pages/ has the pages, and the other modules are what the pages share.
// package.json, types/ and the configuration files beside them are only for "make lint-console".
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

// filesPrefix is the URL path of the console's scripts, styles and icon. Its HTML page is at "/".
const filesPrefix = "/console/"

// contentTypes has the media type for each file extension in web/. The system's own table, which
// package mime reads, is wrong about scripts on some machines.
var contentTypes = map[string]string{
	".html": "text/html",
	".css":  "text/css",
	".js":   "text/javascript",
	".svg":  "image/svg+xml",
}

// securityPolicy is the Content-Security-Policy. It lets the page load only its own files, and lets
// no text become markup or script.
const securityPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

// Register adds the console's routes to mux: its page at "/", and its files under "/console/". The
// routes need no token, since the files hold no data.
func Register(mux *http.ServeMux) {
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, r *http.Request) {
		serveFile(w, r, "index.html")
	})
	mux.HandleFunc("GET "+filesPrefix+"{file...}", func(w http.ResponseWriter, r *http.Request) {
		file := r.PathValue("file")
		if file == "" {
			// A relative redirect also works behind a proxy that adds a path prefix.
			w.Header().Set("Location", "../")
			w.WriteHeader(http.StatusFound)
			return
		}
		serveFile(w, r, file)
	})
}

// serveFile responds with the named file of web/ and the security headers, or with 404. A browser
// must revalidate its copy by the ETag, so it gets the new console as soon as the node is upgraded.
func serveFile(w http.ResponseWriter, r *http.Request, name string) {
	content, err := web.ReadFile("web/" + name)
	if err != nil {
		http.NotFound(w, r)
		return
	}
	h := w.Header()
	h.Set("Content-Type", contentTypes[filepath.Ext(name)]+"; charset=utf-8")
	h.Set("Content-Security-Policy", securityPolicy)
	h.Set("X-Content-Type-Options", "nosniff")
	h.Set("Referrer-Policy", "no-referrer")
	h.Set("Cross-Origin-Opener-Policy", "same-origin")
	h.Set("Cache-Control", "no-cache")
	h.Set("ETag", fmt.Sprintf(`"%x"`, xxhash.Sum64(content)))
	http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(content))
}
