package weir

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/weirhq/weir/internal/agent/follow"
	"github.com/weirhq/weir/internal/api/client"
	"github.com/weirhq/weir/internal/limit/engine"
)

// Control names a control plane for a limiter to follow. The limiter still decides
// in this process, and never waits for it. With [Config.DataDir] it keeps the last
// good version there, and can start while the control plane is down.
type Control struct {
	// URLs are the admin addresses of control planes on one database, such as http://127.0.0.1:8082.
	URLs []string
	// Token has the role node.
	Token string
	TLS   *tls.Config
	// Name is shown by `weir policy status`. The default is the host's and the program's.
	Name string
	// StaleAfter is how long the control plane may be silent before the policy counts as stale. The default is 5 minutes.
	StaleAfter time.Duration
	// StartTimeout is how long [New] waits for a first version if it has no copy. It then
	// fails, or with a [Config.Policy], enforces that until one comes. The default is 5 s.
	StartTimeout time.Duration
}

// PolicyStatus is what a limiter that decides in this process runs.
type PolicyStatus struct {
	// Version is the enforced one. It is 0 while Config.Policy stands in for a control plane's.
	Version int64
	// Stale says that the control plane has been silent for longer than StaleAfter.
	Stale bool
}

// PolicyStatus asks no one. It is zero for a connected limiter.
func (l *Limiter) PolicyStatus() PolicyStatus {
	if l.follower != nil {
		status := l.follower.Status()
		return PolicyStatus{status.Version, status.Stale}
	}
	if l.engine != nil {
		return PolicyStatus{Version: l.engine.Plan().Enforced.Number}
	}
	return PolicyStatus{}
}

func (c *Config) newFollower() (f *follow.Follower, disconnect func(), err error) {
	if c.Control.StaleAfter != 0 && c.Control.StaleAfter < time.Second || c.Control.StartTimeout < 0 {
		return nil, nil, errors.New("weir: StaleAfter must be at least a second, and StartTimeout cannot be negative")
	}
	remote, err := client.New(
		client.Options{Nodes: c.Control.URLs, Token: c.Control.Token, TLS: c.Control.TLS, Timeout: follow.Timeout},
	)
	if err != nil {
		return nil, nil, fmt.Errorf("weir: Control: %w", err)
	}
	host, _ := os.Hostname() // the program alone still tells something
	return follow.New(follow.Options{
		Control: remote, Name: cmp.Or(c.Control.Name, host+":"+filepath.Base(os.Args[0])), Region: c.Region.Name,
		DataDir: c.DataDir, StaleAfter: c.Control.StaleAfter, Logger: ownLogger(c.Logger),
	}), remote.Close, nil
}

func (l *Limiter) follow(config *Config) error {
	l.engine.SetPlan(engine.Plan{Enforced: engine.Version{Policy: l.engine.Plan().Enforced.Policy}})
	l.follower.Attach(l.policy)
	ctx, cancel := context.WithTimeout(context.Background(), cmp.Or(config.Control.StartTimeout, 5*time.Second))
	defer cancel()
	if err := l.follower.First(ctx); err != nil && (config.Policy == nil || !errors.Is(err, follow.ErrNoVersion)) {
		return err
	}
	l.follower.Start()
	return nil
}
