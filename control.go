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

// Control tells a limiter to take its policy from a control plane, the service that stores and
// rolls out policy versions. The limiter fetches new versions in the background. It still decides
// in this process, and no decision waits for the control plane.
//
// With [Config.DataDir], the limiter saves the last good version, and so can start while the
// control plane is down.
type Control struct {
	// URLs lists the admin addresses of control planes that share one database, such as
	// http://127.0.0.1:8082.
	URLs []string
	// Token is a control plane token with the role "node".
	Token string
	// TLS configures connections to https:// URLs. It may be nil.
	TLS *tls.Config
	// Name identifies this limiter in the output of `weir policy status`. The default is the host's
	// name and the program's name, joined by a colon.
	Name string
	// StaleAfter is how long the control plane may be unreachable before [PolicyStatus] reports the
	// policy as stale. It must be at least a second. The default is 5 minutes.
	StaleAfter time.Duration
	// StartTimeout is how long [New] waits for a first version when it has no saved copy. After
	// that New fails, unless [Config.Policy] is set, in which case the limiter enforces that policy
	// until a version arrives. The default is 5 s.
	StartTimeout time.Duration
}

// PolicyStatus describes the policy that a limiter made by [New] is enforcing.
type PolicyStatus struct {
	// Version is the number of the enforced version. Without a control plane it starts at 1, and
	// each [Limiter.SetPolicy] adds one. With a control plane it is 0 while [Config.Policy] is
	// enforced in place of a first version.
	Version int64
	// Stale reports whether the control plane has been unreachable for longer than
	// [Control.StaleAfter].
	Stale bool
}

// PolicyStatus returns the last known status of the limiter's policy. It does no I/O. For a limiter
// made by [Connect] it returns the zero value.
func (l *Limiter) PolicyStatus() PolicyStatus {
	if l.follower != nil {
		status := l.follower.Status()
		return PolicyStatus{Version: status.Version, Stale: status.Stale}
	}
	if l.engine != nil {
		return PolicyStatus{Version: l.engine.Plan().Enforced.Number}
	}
	return PolicyStatus{}
}

// newFollower validates c.Control and returns a follower of that control plane, not yet started.
// The disconnect function closes the follower's connections.
func (c *Config) newFollower() (f *follow.Follower, disconnect func(), err error) {
	if c.Control.StaleAfter != 0 && c.Control.StaleAfter < time.Second || c.Control.StartTimeout < 0 {
		return nil, nil, errors.New("weir: StaleAfter must be at least a second, and StartTimeout cannot be negative")
	}
	remote, err := client.New(client.Options{
		Nodes:   c.Control.URLs,
		Token:   c.Control.Token,
		TLS:     c.Control.TLS,
		Timeout: follow.Timeout,
	})
	if err != nil {
		return nil, nil, fmt.Errorf("weir: Control: %w", err)
	}
	host, _ := os.Hostname() // without a host name, the program's name is still useful
	f = follow.New(follow.Options{
		Control:    remote,
		Name:       cmp.Or(c.Control.Name, host+":"+filepath.Base(os.Args[0])),
		Region:     c.Region.Name,
		DataDir:    c.DataDir,
		StaleAfter: c.Control.StaleAfter,
		Logger:     componentLogger(c.Logger),
	})
	return f, remote.Close, nil
}

// startFollowing waits up to StartTimeout for a first policy version, and then keeps the policy up
// to date in the background. If no version arrives, it fails unless config has a Policy to enforce
// meanwhile.
func (l *Limiter) startFollowing(config *Config) error {
	// Only the control plane numbers versions, so the initial policy is version 0.
	initial := engine.Version{Policy: l.engine.Plan().Enforced.Policy}
	l.engine.SetPlan(engine.Plan{Enforced: initial})
	l.follower.Attach(l.policy)
	ctx, cancel := context.WithTimeout(context.Background(), cmp.Or(config.Control.StartTimeout, 5*time.Second))
	defer cancel()
	err := l.follower.WaitForPolicy(ctx)
	usesOwnPolicy := config.Policy != nil && errors.Is(err, follow.ErrNoVersion)
	if err != nil && !usesOwnPolicy {
		return err
	}
	l.follower.Start()
	return nil
}
