package weir

import (
	"crypto/tls"
	"net/http"
	"time"
)

// Region configures a limiter that runs in one of several regions, each of which has its own store.
type Region struct {
	// Name is this region's name, as the policy and the other regions know it.
	Name string
	// Peers maps the name of each other region to the URLs of its nodes, or of servers that serve
	// [Limiter.RegionHandler] at /v1/region. A limiter without peers does not exchange quota with
	// other regions. It uses the share that the other processes in its region obtain.
	Peers map[string][]string
	// Token is the secret with which regions authenticate each other. All regions must use the same
	// one.
	Token string
	// TLS configures connections to https:// peers. It may be nil.
	TLS *tls.Config
	// Timeout is the longest that a call waits for another region. The default is 500 ms.
	Timeout time.Duration
}

// RegionHandler returns the handler for calls from other regions. Serve it at the path /v1/region.
// If the limiter has no region, or was made by [Connect], the handler responds with 404.
func (l *Limiter) RegionHandler() http.Handler {
	if l.engine == nil || l.engine.RegionHandler() == nil {
		return http.NotFoundHandler()
	}
	return l.engine.RegionHandler()
}
