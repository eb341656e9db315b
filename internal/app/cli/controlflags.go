package cli

import (
	"errors"
	"time"

	"github.com/spf13/pflag"

	"github.com/weirhq/weir/internal/agent/follow"
	"github.com/weirhq/weir/internal/app/server"
	"github.com/weirhq/weir/internal/base/tlsconfig"
	"github.com/weirhq/weir/internal/control"
)

const databaseUsage = "the control plane's database, as a postgres:// `URL` (default: SQLite in the data dir)"

// controlFlags are the flags of `weir serve` that say which control plane the node holds or
// follows.
type controlFlags struct{ ca string }

func (cf *controlFlags) register(f *pflag.FlagSet, c *server.Control) {
	c.MaxExemption = control.DefaultMaxExemption
	c.History = control.DefaultHistory
	c.StaleAfter = follow.DefaultStaleAfter
	f.StringSliceVar(&c.Follow, "control", nil,
		"get the policy from the control plane at this admin `URL`; repeat it for several that share a database")
	f.StringVar(&c.Token, "control-token", "", "the `token` for --control, which needs the role node")
	f.StringVar(&cf.ca, "control-ca", "", "trust the CA certificates in this PEM `file` for --control")
	f.StringVar(&c.Database, "database", "", databaseUsage)
	f.Int64Var(&c.ReplaceVersion, "replace-version", 0,
		"let the --policy file replace the database's policy, if its enforced version has this `number`")
	f.Var(spanFlag{&c.MaxExemption}, "max-exemption", "the longest that a temporary exemption may last")
	f.Var(spanFlag{&c.History}, "history", "how long the control plane keeps counts of traffic, for charts and reports")
	f.Var(spanFlag{&c.StaleAfter}, "stale-after",
		"report the policy as stale after this long without contact with the control plane")
	f.StringVar(&c.NodeName, "node-name", "", "this node's `name` in the fleet (default: its host and port)")
}

// read checks that the flags fit together, and completes config.Control.
func (cf *controlFlags) read(f *pflag.FlagSet, config *server.Config) (err error) {
	c := &config.Control
	follows := len(c.Follow) > 0
	switch {
	case follows && config.PolicyFile != "":
		return errors.New("--policy and --control are two sources of truth; give one")
	case follows && (f.Changed("database") || f.Changed("max-exemption") || f.Changed("history")):
		return errors.New(
			"a node with --control holds no control plane, so --database, " +
				"--max-exemption and --history belong to the one that it follows",
		)
	case c.ReplaceVersion != 0 && config.PolicyFile == "":
		return errors.New("--replace-version needs --policy, the file that is to replace that version")
	case follows && c.Token == "":
		return errors.New("--control needs WEIR_CONTROL_TOKEN, a token from `weir token create NAME --role node`")
	}
	c.TLS, err = tlsconfig.Client(cf.ca, "", "")
	return errors.Join(
		err,
		atLeast("stale-after", c.StaleAfter, time.Second),
		atLeast("max-exemption", c.MaxExemption, time.Second),
		atLeast("history", c.History, time.Hour),
	)
}
