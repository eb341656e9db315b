package jwtauth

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
	// fetchPause is the least time between two fetches. It keeps tokens with made-up key ids from
	// flooding the issuer.
	fetchPause = 5 * time.Second
	// refreshAfter is the age at which the keys are fetched again in the background.
	refreshAfter = 5 * time.Minute
	// overdueAfter is the age of the keys at which a request waits for new ones.
	overdueAfter = 6 * time.Minute
	maxJWKSSize  = 1 << 20
)

var errNoKeys = errors.New("the keys to verify a JWT with could not be fetched")

// remoteKeys caches a JWKS from a URL. The last set that was fetched stays in use through any
// outage of the issuer. It is safe for concurrent use.
type remoteKeys struct {
	url     string
	onError func(error)

	mu                     sync.Mutex
	keys                   keyfunc.Keyfunc
	fetched, tried, failed time.Time
	// fetching is closed when the fetch in progress, or the last one, ends.
	fetching chan struct{}
}

// key returns the key that verifies the token. It blocks for a fetch only if the key is unknown, or
// if the cached keys are so old that any of them may have been withdrawn.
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

// isOverdue reports whether the keys are too old to use without a fetch. It is false while the
// issuer is known to be down, since waiting would not help.
func (r *remoteKeys) isOverdue() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return time.Since(r.fetched) > overdueAfter && time.Since(r.failed) > refreshAfter
}

// current returns the cached keys, which may be nil, and a channel that is closed when the latest
// fetch ends. It starts a fetch if the keys are old or lacksKey is set, at most once in fetchPause.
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

// refresh fetches the keys, caches them or reports the error, and closes done.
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

// readKeys parses a JWKS, and returns a function that looks up its usable keys. There may be none.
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
