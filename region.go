package weir

import (
	"crypto/tls"
	"net/http"
	"time"
)

// Region places a limiter among regions that each have their own store.
type Region struct {
	Name string
	// Peers has, for each other region, the URLs of its nodes, or of servers that
	// have [Limiter.RegionHandler] at /v1/region. Without peers a limiter only
	// follows the share that others in its region trade.
	Peers map[string][]string
	// Token is the secret that all regions share.
	Token string
	// TLS is for https:// peers.
	TLS *tls.Config
	// Timeout is the longest wait for another region. The default is 500 ms.
	Timeout time.Duration
}

// RegionHandler answers other regions' calls to /v1/region. For a limiter with no
// region it answers 404.
func (l *Limiter) RegionHandler() http.Handler {
	if l.engine == nil || l.engine.RegionHandler() == nil {
		return http.NotFoundHandler()
	}
	return l.engine.RegionHandler()
}
