package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/api/gatewayapi"
	"github.com/weirhq/weir/internal/control"
)

const (
	gatewayPath = "/v1/gateway"
	forcesPath  = "/v1/forces"
)

func (a *app) gatewayCommand() *cobra.Command {
	return groupCommand(
		"gateway",
		"Inspect a gateway, purge its cache, and force the state of its routes and circuit breakers",
		"  weir gateway status\n"+
			"  weir gateway purge /products/7\n"+
			"  weir gateway route products degraded --for 15min --reason 'database failover'",
		a.gatewayStatusCommand(),
		a.purgeCommand(),
		a.addIDsCommand(),
		a.forcesCommand(),
		a.forceCommand(
			"route",
			"Make a route use its fallbacks in place of its upstream for a time, on every node",
			fleet.Degraded,
		),
		a.forceCommand(
			"breaker",
			"Hold an upstream's circuit breaker open or closed for a time, on every node",
			fleet.Open,
			fleet.Closed,
		),
	)
}

func (a *app) gatewayStatusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "status",
		Short:   "Show one node's routes, upstreams and cache",
		Example: "  weir gateway status",
		Args:    cobra.NoArgs,
	}
	return a.withAdmin(cmd, func(s *invocation) error {
		status, err := get[gatewayapi.Status](s, gatewayPath)
		return s.show(status, err, func() {
			routes := rowsOf(status.Routes, func(r gatewayapi.RouteStatus) []any {
				n := r.Answers
				ids := any("-")
				if r.IDs != nil {
					ids = *r.IDs
				}
				cachedKiB := (r.CachedBytes + 1023) >> 10
				return []any{
					r.Name, n["origin"], n["cache"], n["stale"], n["backup"], n["static"], n["queue"], n["error"],
					cachedKiB, r.OwedDeletes, ids,
				}
			})
			const header = "ROUTE\tORIGIN\tCACHE\tSTALE\tBACKUP\tSTATIC\tQUEUE\tERROR\tCACHED KiB\tOWED DELETES\tIDS"
			s.table("", header, routes)
			s.say("")
			upstreams := rowsOf(status.Upstreams, func(u gatewayapi.UpstreamStatus) []any {
				limit := "none"
				if u.Limit != 0 {
					limit = fmt.Sprint(u.Limit)
				}
				return []any{u.Name, u.Breaker, u.InFlight, limit}
			})
			s.table("", "UPSTREAM\tBREAKER\tIN FLIGHT\tADAPTIVE LIMIT", upstreams)
			s.say("\nshared cache: %s", status.SharedCache)
			if len(status.Forces) > 0 {
				s.say("")
				s.listForces(status.Forces)
			}
		})
	})
}

// showReceipt prints the routes that a cache purge or an addition of IDs reached. The text done
// starts the line.
func (s *invocation) showReceipt(receipt gatewayapi.Receipt, err error, done string) error {
	if receipt.Pending {
		s.warn([]string{"Redis did not answer, so only this node has it so far; it goes on trying"})
	}
	return s.show(receipt, err, func() {
		s.say("%s %s", done, cmp.Or(strings.Join(receipt.Routes, ", "), "no route, since none has a cache"))
	})
}

func (a *app) purgeCommand() *cobra.Command {
	var p gatewayapi.Purge
	cmd := &cobra.Command{
		Use:   "purge [PATH...]",
		Short: "Delete cached responses, on every node that shares this node's Redis",
		Long: "Delete cached responses, on every node that shares this node's Redis.\n" +
			"A path covers its responses for every query string, host and caller.",
		Example: "  weir gateway purge /products/7 /products/8\n" +
			"  weir gateway purge --route products --reason 'wrong prices'",
	}
	cmd.Flags().StringVar(&p.Route, "route", "", "purge only the route with this `name`; with no PATH, purge all of it")
	cmd.Flags().BoolVar(&p.All, "all", false, "purge every route")
	cmd.Flags().StringVar(&p.Reason, "reason", "", "`why` you are doing this, for the audit log")
	return a.withAdmin(cmd, func(s *invocation) error {
		p.Paths = s.args
		if p.All == (p.Route != "" || len(p.Paths) > 0) {
			return usageError{errors.New("give paths, --route or both; or else --all")}
		}
		receipt, err := post[gatewayapi.Receipt](s, gatewayPath+"/purge", p)
		return s.showReceipt(receipt, err, "purged from")
	})
}

func (a *app) addIDsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "add-ids ROUTE ID...",
		Short:   "Add new IDs to a route's valid_ids filter",
		Example: "  weir gateway add-ids products 1041 1042",
		Args:    cobra.MinimumNArgs(2),
	}
	return a.withAdmin(cmd, func(s *invocation) error {
		receipt, err := post[gatewayapi.Receipt](
			s,
			gatewayPath+"/ids",
			gatewayapi.NewIDs{Route: s.args[0], IDs: s.args[1:]},
		)
		return s.showReceipt(receipt, err, "added to")
	})
}

// forceCommand returns `weir gateway route` or `weir gateway breaker`, according to name. The
// command accepts the given states, and auto.
func (a *app) forceCommand(name, short string, states ...fleet.ForcedState) *cobra.Command {
	var r control.ForceRequest
	var span time.Duration
	var words []string
	for _, state := range append(states, fleet.Auto) {
		words = append(words, string(state))
	}
	target := "ROUTE"
	into := &r.Route
	example := "products"
	if name == "breaker" {
		target = "UPSTREAM"
		into = &r.Upstream
		example = "shop"
	}
	cmd := &cobra.Command{
		Use:   name + " " + target + " " + strings.Join(words, "|"),
		Short: short,
		Long:  short + ".\nThe state auto returns to normal behaviour before that time is up.",
		Example: fmt.Sprintf(
			"  weir gateway %[1]s %[2]s %[3]s --for 15min --reason 'database failover'\n  "+
				"weir gateway %[1]s %[2]s auto",
			name,
			example,
			words[0],
		),
		Args: exactArgs("a name", "a state"),
	}
	cmd.Flags().Var(spanFlag{&span}, "for", "how long to force the state, up to 24h")
	cmd.Flags().StringVar(&r.Reason, "reason", "", "`why` you are doing this, for the audit log")
	return a.withAdmin(cmd, func(s *invocation) error {
		*into = s.args[0]
		r.State = fleet.ForcedState(s.args[1])
		r.Seconds = wholeSeconds(span)
		if !slices.Contains(words, s.args[1]) {
			return usageError{fmt.Errorf("the state is one of %s, not %.64q", strings.Join(words, ", "), s.args[1])}
		}
		if r.State != fleet.Auto && (span == 0 || r.Reason == "") {
			return usageError{errors.New("a force needs --for and --reason")}
		}
		f, err := post[fleet.Force](s, forcesPath, r)
		return s.show(f, err, func() {
			if f.State == fleet.Auto {
				s.say("%s is no longer forced", s.args[0])
			} else {
				s.say("%s is %s until %s", s.args[0], f.State, formatTime(f.Expires))
			}
		})
	})
}

func (a *app) forcesCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "forces",
		Short:   "List the routes and circuit breakers whose state is forced",
		Example: "  weir gateway forces",
		Args:    cobra.NoArgs,
	}
	return a.withAdmin(cmd, func(s *invocation) error {
		list, err := get[map[string][]fleet.Force](s, forcesPath)
		return s.show(list, err, func() { s.listForces(list["forces"]) })
	})
}

func (s *invocation) listForces(forces []fleet.Force) {
	s.table("nothing is forced", "FORCED\tSTATE\tUNTIL\tBY\tREASON", rowsOf(forces, func(f fleet.Force) []any {
		return []any{cmp.Or(f.Route, f.Upstream), f.State, f.Expires, f.Author, f.Reason}
	}))
}
