package redis

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/internal/store"
)

const (
	// stuckAfter is when a silent connection is given up and dialled anew.
	stuckAfter = 3 * time.Second
	// refreshEvery is how often Sentinel or a Cluster is asked who is primary.
	refreshEvery = time.Second
)

// link is a client that need not exist yet, since a node starts while Redis is down.
type link struct {
	option  rueidis.ClientOption
	current atomic.Pointer[rueidis.Client]

	mu      sync.Mutex
	dialled time.Time
	err     error
	closing sync.WaitGroup
}

func newLink(option rueidis.ClientOption) *link {
	option.DisableCache = true
	// A charge whose outcome is unknown must never be sent again.
	option.DisableRetry = true
	option.AlwaysPipelining = true
	option.PipelineMultiplex = -1 // one connection to each server
	option.ConnWriteTimeout = stuckAfter
	option.Dialer.Timeout, option.Sentinel.Dialer.Timeout = stuckAfter, stuckAfter
	option.ClientSetInfo = rueidis.DisableClientSetInfo
	option.Sentinel.TopologyRefreshInterval = refreshEvery
	option.ClusterOption = rueidis.ClusterOption{ShardsRefreshInterval: refreshEvery, MaxMovedRedirections: 8}
	return &link{option: option}
}

func (l *link) client() (rueidis.Client, error) {
	if client := l.current.Load(); client != nil {
		return *client, nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if client := l.current.Load(); client != nil {
		return *client, nil
	}
	if errors.Is(l.err, errClosed) || l.err != nil && time.Since(l.dialled) < probePause {
		return nil, l.err
	}
	option := l.option
	option.InitAddress = slices.Clone(option.InitAddress)
	client, err := rueidis.NewClient(option)
	if l.dialled, l.err = time.Now(), nil; err != nil {
		if client != nil {
			client.Close()
		}
		l.err = store.NotApplied(fmt.Errorf("connect to Redis at %s: %w", strings.Join(l.option.InitAddress, ", "), err))
		return nil, l.err
	}
	l.current.Store(&client)
	return client, nil
}

// redial drops the connections, since the address may by now lead to a new primary.
func (l *link) redial() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if time.Since(l.dialled) > refreshEvery/2 {
		l.drop()
	}
}

func (l *link) drop() {
	if client := l.current.Swap(nil); client != nil {
		l.closing.Go((*client).Close)
	}
}

func (l *link) close() {
	l.mu.Lock()
	l.err = store.NotApplied(errClosed)
	l.drop()
	l.mu.Unlock()
	l.closing.Wait()
}

// codeOf is the first word of an error from Redis, or empty for any other.
func codeOf(err error) string {
	refusal, ok := errors.AsType[*rueidis.RedisError](err)
	if !ok {
		return ""
	}
	code, _, _ := strings.Cut(refusal.Error(), " ")
	return code
}

// isPassing has the states in which Redis refuses a script before its first write.
func isPassing(code string) bool {
	return slices.Contains([]string{"LOADING", "READONLY", "OOM", "BUSY", "MISCONF", "NOREPLICAS", "MASTERDOWN", "CLUSTERDOWN", "TRYAGAIN"}, code)
}

// wasNotApplied reports whether a failed call is certain to have changed nothing.
func wasNotApplied(err error) bool {
	failure, isNetwork := errors.AsType[*net.OpError](err)
	return isNetwork && failure.Op == "dial" || errors.Is(err, rueidis.ErrNoSlot) || isPassing(codeOf(err))
}

// misconfiguration gives the errors that waiting will not mend, and nil for others.
func misconfiguration(err error) error {
	code := codeOf(err)
	switch {
	case code == "CROSSSLOT" || code == "MOVED":
		return errors.New("that Redis is part of a Cluster; use redis+cluster://")
	case code != "" && !isPassing(code) && !strings.Contains(err.Error(), "max number of clients"),
		errors.As(err, new(*tls.CertificateVerificationError)), errors.As(err, new(tls.RecordHeaderError)):
		return err
	}
	return nil
}
