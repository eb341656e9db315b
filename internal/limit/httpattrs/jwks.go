package httpattrs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/MicahParks/jwkset"
	"github.com/MicahParks/keyfunc/v3"
	"github.com/golang-jwt/jwt/v5"

	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	fetchTimeout = 3 * time.Second
	// fetchPause keeps tokens with made-up key ids from flooding the issuer.
	fetchPause = 5 * time.Second
	// After refreshAfter the keys are fetched in the background, and after overdueAfter a token waits for that.
	refreshAfter = 5 * time.Minute
	overdueAfter = 6 * time.Minute
	maxJWKSSize  = 1 << 20
)

var errNoKeys = errors.New("the keys to verify a JWT with could not be fetched")

// remoteKeys is a JWKS at a URL. The last one fetched outlives any outage there.
type remoteKeys struct {
	url     string
	onError func(error)

	mu                     sync.Mutex
	keys                   keyfunc.Keyfunc
	fetched, tried, failed time.Time
	// fetching is closed when the fetch in progress, or the last one, ends.
	fetching chan struct{}
}

// key makes a request wait only for a key that is not known yet, or after so long without
// tokens that any key may have been withdrawn.
func (r *remoteKeys) key(token *jwt.Token) (any, error) {
	if keys, _ := r.current(false); keys != nil && !r.isOverdue() {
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

// isOverdue is false while the issuer is known to be down, since waiting would not help.
func (r *remoteKeys) isOverdue() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return time.Since(r.fetched) > overdueAfter && time.Since(r.failed) > refreshAfter
}

func (r *remoteKeys) current(lacksKey bool) (keyfunc.Keyfunc, <-chan struct{}) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if (lacksKey || time.Since(r.fetched) > refreshAfter) && time.Since(r.tried) > fetchPause {
		r.tried = time.Now()
		r.fetching = make(chan struct{})
		go r.refresh(r.fetching)
	}
	return r.keys, r.fetching
}

func (r *remoteKeys) refresh(done chan struct{}) {
	defer close(done)
	keys, set, err := r.fetch()
	if err != nil {
		r.onError(fmt.Errorf("fetch %s: %w", r.url, err))
	} else if len(set.Keys) == 0 {
		r.onError(fmt.Errorf("fetch %s: %s", r.url, strings.Join(set.Warnings(), "; ")))
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if err != nil {
		r.failed = time.Now()
		return
	}
	r.keys = keys
	r.fetched = time.Now()
}

func (r *remoteKeys) fetch() (keyfunc.Keyfunc, policy.KeySet, error) {
	response, err := (&http.Client{Timeout: fetchTimeout}).Get(r.url)
	if err != nil {
		return nil, policy.KeySet{}, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, policy.KeySet{}, fmt.Errorf("got %s", response.Status)
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, maxJWKSSize))
	if err != nil {
		return nil, policy.KeySet{}, err
	}
	return readKeys(body)
}

// readKeys makes a verifier of the usable keys of a JWKS, of which there may be none.
func readKeys(content []byte) (keyfunc.Keyfunc, policy.KeySet, error) {
	set, err := policy.ReadKeySet(content)
	if err != nil {
		return nil, set, err
	}
	storage := jwkset.NewMemoryStorage()
	if err := storage.KeyReplaceAll(context.Background(), set.Keys); err != nil {
		return nil, set, err
	}
	keys, err := keyfunc.New(keyfunc.Options{Storage: storage})
	return keys, set, err
}
