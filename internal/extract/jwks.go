package extract

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/MicahParks/keyfunc/v3"
	"github.com/golang-jwt/jwt/v5"
)

const (
	fetchTimeout = 3 * time.Second
	// fetchPause keeps tokens with made-up key ids from flooding the issuer.
	fetchPause = 5 * time.Second
	// refreshAfter is how long a key that the issuer has withdrawn is still believed.
	refreshAfter = 5 * time.Minute
	maxJWKSSize  = 1 << 20
)

var errNoKeys = errors.New("the keys to verify a JWT with could not be fetched")

// remoteKeys is a JWKS at a URL. The last one fetched outlives any outage there.
type remoteKeys struct {
	url     string
	onError func(error)

	mu             sync.Mutex
	keys           keyfunc.Keyfunc
	fetched, tried time.Time
	// fetching is closed when the fetch in progress, or the last one, ends.
	fetching chan struct{}
}

// key makes a request wait only for a key that is not known yet.
func (r *remoteKeys) key(token *jwt.Token) (any, error) {
	if keys, _ := r.current(false); keys != nil {
		if key, err := keys.Keyfunc(token); err == nil {
			return key, nil
		}
	}
	_, fetching := r.current(true)
	<-fetching
	if keys, _ := r.current(false); keys != nil {
		return keys.Keyfunc(token)
	}
	return nil, errNoKeys
}

func (r *remoteKeys) current(lacksKey bool) (keyfunc.Keyfunc, <-chan struct{}) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if (lacksKey || time.Since(r.fetched) > refreshAfter) && time.Since(r.tried) > fetchPause {
		r.tried, r.fetching = time.Now(), make(chan struct{})
		go r.refresh(r.fetching)
	}
	return r.keys, r.fetching
}

func (r *remoteKeys) refresh(done chan struct{}) {
	defer close(done)
	keys, err := r.fetch()
	if err != nil {
		r.onError(fmt.Errorf("fetch %s: %w", r.url, err))
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.keys, r.fetched = keys, time.Now()
}

func (r *remoteKeys) fetch() (keyfunc.Keyfunc, error) {
	response, err := (&http.Client{Timeout: fetchTimeout}).Get(r.url)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, maxJWKSSize))
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK || !bytes.Contains(body, []byte(`"kty"`)) {
		return nil, fmt.Errorf("got %s, with no keys", response.Status)
	}
	return keyfunc.NewJWKSetJSON(body)
}
