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

// saveRetryPause is the pace that event.Saves expects of a writer that fails.
const saveRetryPause = time.Second

func (n *node) dataDir() nodefile.Dir { return nodefile.Dir(n.Store.DataDir) }

// readTokens makes an admin token if there is none, but leaves storing it to saveAccess.
func (n *node) readTokens() error {
	n.APIToken = strings.TrimSpace(n.APIToken)
	n.AdminToken = strings.TrimSpace(n.AdminToken)
	if err := cmp.Or(authtoken.Check(n.APIToken), authtoken.Check(n.AdminToken)); err != nil || n.AdminToken != "" {
		return err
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

// saveAccess stores what commands need to reach the admin listener at that URL, which is empty if
// the listener is off. A disk that is full stops no start: the returned task tries until it succeeds.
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

// controlOnDisk is a control plane whose database is in the data dir. Every report writes to that,
// and one that fails is repeated each second, so reports show whether the database can be saved.
type controlOnDisk struct {
	fleet.Control
	onError func(error)
}

func (c controlOnDisk) Report(ctx context.Context, r fleet.Report) error {
	err := c.Control.Report(ctx, r)
	if err != nil && ctx.Err() == nil {
		c.onError(err)
	}
	return err
}

func (n *node) databaseFailed(err error) {
	n.saves.Failure(event.SaveFailed)(fmt.Errorf("write to the control plane's database: %w", err))
	n.plane.ReconnectAfter(err)
}
