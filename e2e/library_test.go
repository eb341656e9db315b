package e2e

import (
	"fmt"
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/testenv"
)

func TestLibraryFollowsAControlPlane(t *testing.T) {
	t.Parallel()
	p := startPlane(t)
	config := weir.Config{
		Control: &weir.Control{URLs: []string{"http://" + p.address}, Token: p.token("app", "node"), Name: "app", StaleAfter: time.Second, StartTimeout: time.Minute},
		DataDir: t.TempDir(), Logger: slog.New(slog.DiscardHandler),
	}
	start := func() *weir.Limiter {
		limiter, err := weir.New(config)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = limiter.Close() })
		return limiter
	}
	answers := func(limiter *weir.Limiter) string {
		d, err := limiter.Allow(t.Context(), weir.Request{})
		return fmt.Sprint(d.PolicyVersion, " ", d.Limit, " ", err)
	}
	limiter := start()
	testenv.Equal(t, "at first", answers(limiter), "1 per-user <nil>")
	p.apply("limits: [{name: new, rate: 5/s}]")
	p.await("the limiter's report", func(s control.FleetStatus) bool { return s.Nodes[0].Name == "app" && s.Nodes[0].Version == 2 })
	testenv.Equal(t, "after a change", answers(limiter), "2 new <nil>")
	own, _ := weir.OneLimit("own", "1/s")
	testenv.Equal(t, "SetPolicy is refused", limiter.SetPolicy(own) != nil, true)
	_, err := weir.New(weir.Config{Policy: own, Control: &weir.Control{URLs: config.Control.URLs, Token: "wrong", StartTimeout: time.Minute}, Logger: config.Logger})
	testenv.Equal(t, fmt.Sprint(err), strings.Contains(fmt.Sprint(err), "the token is wrong"), true)

	p.Stop(os.Kill)
	testenv.Eventually(t, "staleness", func() bool { return limiter.PolicyStatus().Stale })
	testenv.Equal(t, "closing", limiter.Close(), nil)
	config.Control.StartTimeout = 50 * time.Millisecond
	testenv.Equal(t, "from its copy", answers(start()), "2 new <nil>")
	config.DataDir = ""
	_, err = weir.New(config)
	testenv.Equal(t, fmt.Sprint(err), strings.Contains(fmt.Sprint(err), "no policy from an earlier run"), true)
	config.Policy = own
	limiter = start()
	testenv.Equal(t, "with a stand-in", answers(limiter), "0 own <nil>")
	p.start()
	testenv.Eventually(t, "the stand-in to go", func() bool { return answers(limiter) == "2 new <nil>" })
}
