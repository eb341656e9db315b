package cli

import (
	"cmp"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store/redis"
	"github.com/weirhq/weir/internal/tools/drill"
)

// A whole drill runs on one machine, so its size is bounded.
const (
	maxDrillNodes   = 16
	maxDrillTimeout = 5 * time.Second
)

func (a *app) drillCommand() *cobra.Command {
	var (
		options    drill.Options
		policyFile string
	)
	cmd := &cobra.Command{
		Use:   "drill --policy FILE",
		Short: "Test a policy against a burst, a Redis outage, data loss, a hot tenant and a rollback",
		Long: "Test a policy against a burst, a Redis outage, " +
			"a Redis that comes back empty, a hot tenant and a rollback.\n" +
			"The drill starts its own Redis and nodes on localhost, " +
			"and touches no others. It takes about 20 seconds.\n" +
			"A warning reports harm that follows from the policy's own settings.\n" +
			"A failure reports that a guarantee was broken, and makes the exit code 1.",
		Example: "  weir drill --policy weir.yaml\n" +
			"  weir drill --policy weir.yaml --limit chat-user --nodes 8 --strict",
		Args: policyAsFlag,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if options.Nodes > maxDrillNodes || options.StoreTimeout > maxDrillTimeout {
				const format = "a drill has at most %d nodes, and a store timeout of at most %v"
				return usageError{fmt.Errorf(format, maxDrillNodes, maxDrillTimeout)}
			}
			err = cmp.Or(
				atLeast("nodes", options.Nodes, 1),
				atLeast("store-timeout", options.StoreTimeout, time.Millisecond),
			)
			if err != nil {
				return err
			}
			options.Source, err = yamlfile.ReadFile(policyFile)
			if err == nil {
				options.Policy, err = policy.ParseIn(filepath.Dir(policyFile), options.Source)
			}
			if err != nil {
				return fmt.Errorf("policy %s:\n%w", policyFile, err)
			}
			return a.drill(cmd, options)
		},
	}
	f := cmd.Flags()
	f.SortFlags = false
	f.StringVar(&policyFile, "policy", "", "the policy `file`")
	f.StringSliceVar(&options.Limits, "limit", nil, "drill only the limit with this `name`; repeat it, or use commas")
	f.IntVar(&options.Nodes, "nodes", 3, "how many nodes to start")
	f.DurationVar(&options.StoreTimeout, "store-timeout", redis.DefaultTimeout, "how long the nodes wait for Redis")
	f.StringVar(&options.RedisServer, "redis-server", "redis-server", "the Redis or Valkey server `program` to start")
	f.BoolVar(&options.Strict, "strict", false, "treat warnings as failures")
	markRequired(cmd, "policy")
	return cmd
}

func (a *app) drill(cmd *cobra.Command, options drill.Options) error {
	// Each of these signals would otherwise leave Redis running.
	ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	options.OnScenario = func(s drill.Scenario) {
		if !a.json {
			s.Print(cmd.OutOrStdout())
		}
	}
	report, err := drill.Run(ctx, options)
	switch {
	case err != nil:
	case a.json:
		err = printJSON(cmd.OutOrStdout(), report)
	default:
		report.PrintSummary(cmd.OutOrStdout())
	}
	if err == nil && report.Verdict == drill.Fail {
		return errReported
	}
	return err
}
