package server

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/authtoken"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/nodefile"
	"github.com/weirhq/weir/internal/base/sleep"
)

// saveRetryPause is the pause between attempts at a save that fails. event.Saves expects a failing
// writer to report at this interval.
const saveRetryPause = time.Second

func (n *node) dataDir() nodefile.Dir { return nodefile.Dir(n.Store.DataDir) }

// readTokens validates the configured tokens. If no admin token is configured, it reads the one in
// the data dir or generates a new one. It writes nothing: saveAccess stores a new token later.
func (n *node) readTokens() error {
	n.APIToken = strings.TrimSpace(n.APIToken)
	n.AdminToken = strings.TrimSpace(n.AdminToken)
	if err := cmp.Or(authtoken.Check(n.APIToken), authtoken.Check(n.AdminToken)); err != nil {
		return err
	}
	if n.AdminToken != "" {
		return nil
	}
	if n.dataDir() == "" || n.AdminListen == Off {
		n.AdminToken = rand.Text()
		return nil
	}
	stored, err := n.dataDir().Token()
	switch {
	case errors.Is(err, fs.ErrNotExist):
		n.AdminToken = authtoken.New()
		n.tokenUnsaved = true
	case err != nil:
		return fmt.Errorf("use the data dir: %w", err)
	default:
		n.AdminToken = stored
	}
	return nil
}

// saveAccess writes the admin listener's URL and any new admin token to the data dir, where the
// weir commands look for them. The url is empty if that listener is off. A full disk must not stop
// the node from starting, so the returned task retries a failed write until it succeeds.
func (n *node) saveAccess(url string) (retry func(context.Context)) {
	if n.dataDir() == "" || url == "" {
		return func(context.Context) {}
	}
	if n.tokenUnsaved {
		n.OnNewAdminToken(n.AdminToken)
	}
	save := func() bool {
		err := cmp.Or(n.saveToken(), n.dataDir().SetAddress(url))
		n.saves.Failure(event.SaveFailed)(err)
		return err == nil
	}
	saved := save()
	return func(ctx context.Context) {
		for !saved && sleep.For(ctx, saveRetryPause) == nil {
			saved = save()
		}
	}
}

// saveToken writes the admin token to the data dir, if it is new and not yet saved.
func (n *node) saveToken() error {
	if !n.tokenUnsaved {
		return nil
	}
	if err := n.dataDir().SetToken(n.AdminToken); err != nil {
		return err
	}
	n.tokenUnsaved = false
	n.Logger.Info("admin_token_written", "file", n.dataDir().TokenPath())
	return nil
}

// controlOnDisk wraps a control plane whose database is in the data dir, to detect when that
// database cannot be written. Reports are a good probe: each one writes to the database, and a
// failed one is retried every second.
type controlOnDisk struct {
	fleet.Control
	onError func(error)
}

// Report passes the report on, and calls onError if it fails for any reason but the end of ctx.
func (c controlOnDisk) Report(ctx context.Context, r fleet.Report) error {
	err := c.Control.Report(ctx, r)
	if err != nil && ctx.Err() == nil {
		c.onError(err)
	}
	return err
}

// databaseFailed reports a failed write to the control plane's database, and lets the control plane
// reconnect to it.
func (n *node) databaseFailed(err error) {
	n.saves.Failure(event.SaveFailed)(fmt.Errorf("write to the control plane's database: %w", err))
	n.plane.ReconnectAfter(err)
}
