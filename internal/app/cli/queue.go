package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"path"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/api/gatewayapi"
)

const queuesPath = "/v1/queues"

func queuePath(route, action string) string {
	return queuesPath + "/" + url.PathEscape(route) + "/" + action
}

func (a *app) queueCommand() *cobra.Command {
	cmd := a.withAdmin(&cobra.Command{
		Use:   "queue",
		Short: "Inspect and pause a gateway's queues, and list or retry their dead jobs",
		Args:  cobra.NoArgs,
		Example: "  weir queue\n" +
			"  weir queue pause orders --reason 'database failover'\n" +
			"  weir queue dead orders\n" +
			"  weir queue redrive orders --all",
	}, showQueues)
	status := &cobra.Command{
		Use:     "status",
		Short:   "Show each queue's depth, oldest job and time to drain",
		Example: "  weir queue status --json",
		Args:    cobra.NoArgs,
	}
	cmd.AddCommand(
		a.withAdmin(status, showQueues),
		a.pauseCommand("pause", "Stop delivering a route's jobs on every node, but keep accepting requests"),
		a.pauseCommand("resume", "Resume delivering a route's jobs, and end any backoff of the queue"),
		a.listDeadCommand(),
		a.takeDeadCommand(
			"redrive",
			"Put dead jobs back in the queue, with new attempts and a new deadline",
			"redriven",
		),
		a.takeDeadCommand("discard", "Delete dead jobs permanently", "discarded"),
	)
	return cmd
}

func showQueues(s *invocation) error {
	list, err := get[map[string][]gatewayapi.QueueStatus](s, queuesPath)
	return s.show(list, err, func() { s.listQueues(list["queues"]) })
}

func (s *invocation) listQueues(queues []gatewayapi.QueueStatus) {
	rows := rowsOf(queues, func(q gatewayapi.QueueStatus) []any {
		if q.Error != "" {
			return []any{q.Route, q.State, "-", "-", "-", "-", "-"}
		}
		drain := any("-")
		if q.DrainMS != nil {
			drain = roundToSeconds(*q.DrainMS)
		}
		return []any{
			q.Route,
			q.State,
			q.Depth,
			roundToSeconds(q.OldestMS),
			fmt.Sprintf("%.1f", q.PerSecond),
			drain,
			q.Dead,
		}
	})
	s.table("no route has a queue", "ROUTE\tSTATE\tDEPTH\tOLDEST\tPER SECOND\tDRAINS IN\tDEAD", rows)
	for _, q := range queues {
		if q.State == "no_upstream" {
			s.say(
				"%s has lost its route and its upstream; to deliver its jobs, "+
					"add a route of that name to the gateway's file",
				q.Route,
			)
		} else if q.Retired {
			s.say("%s no longer has a queue in the gateway's file, and is listed until its jobs have ended", q.Route)
		}
		if q.Error != "" {
			s.say("%s: %s", q.Route, oneLine(q.Error))
		} else if p := q.Pause; p != nil {
			s.say("%s was paused by %s at %s: %s",
				q.Route, oneLine(p.By), formatTime(p.Since), oneLine(cmp.Or(p.Reason, "no reason was given")))
		}
	}
}

// pauseCommand returns `weir queue pause` or `weir queue resume`, according to action.
func (a *app) pauseCommand(action, short string) *cobra.Command {
	cmd := &cobra.Command{
		Use:     action + " ROUTE",
		Short:   short,
		Example: "  weir queue " + action + " orders --reason 'database failover'",
		Args:    exactArgs("a route"),
	}
	reason := cmd.Flags().String("reason", "", "`why` you are doing this, for the audit log")
	return a.withAdmin(cmd, func(s *invocation) error {
		status, err := post[gatewayapi.QueueStatus](
			s,
			queuePath(s.args[0], action),
			map[string]string{"reason": *reason},
		)
		return s.show(status, err, func() { s.listQueues([]gatewayapi.QueueStatus{status}) })
	})
}

// eachDeadPage fetches a route's dead jobs, and calls use for each page. The argument most caps the
// total number of jobs.
func (s *invocation) eachDeadPage(route string, most int64, use func([]gatewayapi.DeadJob) error) error {
	for after := int64(0); most > 0; {
		query := fmt.Sprintf("?after=%d&limit=%d", after, min(most, 500))
		page, err := get[gatewayapi.DeadPage](s, queuePath(route, "dead")+query)
		if err != nil || len(page.Jobs) == 0 {
			return err
		}
		if err := use(page.Jobs); err != nil {
			return err
		}
		after = page.Next
		most -= int64(len(page.Jobs))
	}
	return nil
}

func (a *app) listDeadCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "dead ROUTE",
		Short:   "List the jobs that a route's queue has given up on, oldest first",
		Example: "  weir queue dead orders --max 20",
		Args:    exactArgs("a route"),
	}
	limit := cmd.Flags().Int("max", 100, "the most `jobs` to list")
	return a.withAdmin(cmd, func(s *invocation) error {
		if err := atLeast("max", *limit, 1); err != nil {
			return err
		}
		all := []gatewayapi.DeadJob{}
		err := s.eachDeadPage(s.args[0], int64(*limit), func(page []gatewayapi.DeadJob) error {
			all = append(all, page...)
			return nil
		})
		return s.show(map[string]any{"jobs": all}, err, func() {
			rows := rowsOf(all, func(j gatewayapi.DeadJob) []any {
				return []any{j.ID, j.Method + " " + j.Path, j.Ended, j.Reason, j.Attempts, cmp.Or(j.Error, "-")}
			})
			s.table("no job is dead", "ID\tREQUEST\tDIED\tREASON\tATTEMPTS\tERROR", rows)
			if len(all) == *limit {
				s.say("there may be more; raise --max")
			}
		})
	})
}

// takeDeadCommand returns `weir queue redrive` or `weir queue discard`, according to action. The
// word done is the action's past participle, for the output.
func (a *app) takeDeadCommand(action, short, done string) *cobra.Command {
	cmd := &cobra.Command{
		Use:     action + " ROUTE [ID...]",
		Short:   short,
		Long:    short + ".\nIn place of an ID, you can give the job's Location header.",
		Example: "  weir queue " + action + " orders --all --reason 'ticket 4711'",
		Args:    cobra.MinimumNArgs(1),
	}
	all := cmd.Flags().Bool("all", false, "apply to every job that is dead now")
	reason := cmd.Flags().String("reason", "", "`why` you are doing this, for the audit log")
	return a.withAdmin(cmd, func(s *invocation) (err error) {
		route := s.args[0]
		ids := s.args[1:]
		total := gatewayapi.DeadReceipt{Missing: []string{}}
		if *all == (len(ids) > 0) {
			return usageError{errors.New("give ids, or else --all")}
		}
		take := func(ids []string) error {
			request := gatewayapi.DeadJobsRequest{IDs: ids, Reason: *reason}
			receipt, err := post[gatewayapi.DeadReceipt](s, queuePath(route, action), request)
			total.Done += receipt.Done
			total.Missing = append(total.Missing, receipt.Missing...)
			return err
		}
		for i, id := range ids {
			ids[i] = path.Base(id)
		}
		for some := range slices.Chunk(ids, gatewayapi.MaxJobs) {
			if err == nil {
				err = take(some)
			}
		}
		if *all {
			err = s.takeAllDead(route, take)
		}
		if err != nil && total.Done > 0 {
			err = fmt.Errorf("%d were %s, and then: %w", total.Done, done, err)
		}
		err = s.show(total, err, func() { s.say("%d %s", total.Done, done) })
		if err == nil && !*all && len(total.Missing) > 0 {
			return fmt.Errorf("not among the dead of %s: %s", route, oneLine(strings.Join(total.Missing, ", ")))
		}
		return err
	})
}

// takeAllDead calls take for the jobs that are dead now. It counts them first, since a job that
// dies again joins the end of the list.
func (s *invocation) takeAllDead(route string, take func(ids []string) error) error {
	list, err := get[map[string][]gatewayapi.QueueStatus](s, queuesPath)
	if err != nil {
		return err
	}
	// If the route has no queue, ask for one job anyway, so that the node returns its own error.
	count := int64(1)
	for _, q := range list["queues"] {
		if q.Route == route && q.Error != "" {
			return errors.New(q.Error)
		}
		if q.Route == route {
			count = q.Dead
		}
	}
	return s.eachDeadPage(route, count, func(page []gatewayapi.DeadJob) error {
		var ids []string
		for _, job := range page {
			ids = append(ids, job.ID)
		}
		return take(ids)
	})
}
