package cli

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/api/client"
	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
)

func (a *app) checkCommand() *cobra.Command {
	var (
		node    nodeFlags
		request decision.Request
		costs   []string
		ticket  bool
	)
	cmd := &cobra.Command{
		Use:   "check [NAME=VALUE...]",
		Short: "Ask a node whether a request is allowed",
		Long: "Ask a node whether a request with these attributes is allowed.\n" +
			"The request counts against its limits, unless --peek is given. If it is denied, the exit code is 1.",
		Example: "  weir check user=alice path=/api/chat\n  weir check tenant=acme --cost tokens=500 --peek",
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Ticket = decision.TicketModeOf(ticket, false)
			err := cmp.Or(addAttributes(&request, args), addCosts(&request, costs), atLeast("wait", request.Wait, 0))
			if err != nil {
				return usageError{err}
			}
			return a.check(cmd, &node, &request)
		},
	}
	f := cmd.Flags()
	f.SortFlags = false
	f.StringArrayVar(&costs, "cost", nil,
		"the request's cost: a number of requests, or `UNIT=AMOUNT`; repeat it for several units")
	f.BoolVar(&request.Peek, "peek", false, "get the decision without counting the request")
	f.DurationVar(&request.Wait, "wait", 0, "if the request is over a limit, wait up to this long for it to be allowed")
	f.BoolVar(&ticket, "ticket", false, "ask for a ticket, with which the request can later be finished or refunded")
	node.register(f)
	return cmd
}

// addAttributes adds NAME=VALUE arguments to a request.
func addAttributes(r *decision.Request, args []string) error {
	return parsePairs(args, "an attribute like user=alice", func(name, value string) {
		r.Attributes = append(r.Attributes, name, value)
	})
}

// addCosts adds the values of --cost to a request.
func addCosts(r *decision.Request, texts []string) error {
	for _, text := range texts {
		unit, number, ok := strings.Cut(text, "=")
		if !ok {
			unit = amount.Requests
			number = text
		}
		n, err := amount.Parse(number)
		if err != nil {
			return fmt.Errorf("--cost: %q %w", number, err)
		}
		r.Costs = append(r.Costs, amount.Cost{Unit: unit, Amount: n})
	}
	return nil
}

func (a *app) check(cmd *cobra.Command, node *nodeFlags, request *decision.Request) error {
	c, err := node.connect()
	if err != nil {
		return err
	}
	defer c.Close()
	answer, err := c.Check(cmd.Context(), request)
	switch {
	case errors.As(err, new(*tls.CertificateVerificationError)):
		return fmt.Errorf("%w\nPass the authority of the node's certificate with --ca FILE", err)
	case errors.Is(err, client.ErrNoResponse) && errors.As(err, new(*net.OpError)):
		return fmt.Errorf("%w\nStart one with 'weir serve', or name one with --admin URL", err)
	case client.IsUnauthorized(err):
		return fmt.Errorf("%w\nPass --token, or the node's --data-dir", err)
	case err != nil:
	case a.json:
		err = printJSON(cmd.OutOrStdout(), answer)
	default:
		err = printDecision(cmd.OutOrStdout(), &answer)
	}
	if err == nil && !answer.Allowed {
		return errReported
	}
	return err
}

// printDecision prints the result of `weir check`, with a line for each limit.
func printDecision(out io.Writer, answer *wire.CheckResponse) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprint(w, allowedOrDenied(answer.Allowed))
	if !answer.Allowed && answer.Limit != "" {
		fmt.Fprint(w, " by ", answer.Limit)
	}
	if answer.Reason != decision.OK {
		fmt.Fprintf(w, " (%s)", answer.Reason)
	}
	if answer.RetryAfter > 0 {
		fmt.Fprint(w, ": retry after ", answer.RetryAfter.Duration())
	}
	if answer.Delay > 0 {
		fmt.Fprint(w, " after a delay of ", answer.Delay.Duration())
	}
	if answer.Allowed && answer.Reason == decision.OK && len(answer.Limits) == 0 && !answer.Degraded {
		fmt.Fprint(w, ": no limit applies")
	}
	fmt.Fprintln(w)
	if answer.Degraded {
		fmt.Fprintln(w, "degraded: this is not the store's exact answer; weir status says why")
	}
	for _, l := range answer.Limits {
		verdict := allowedOrDenied(l.Allowed)
		if l.Shadow {
			verdict += " in shadow"
		}
		fmt.Fprintf(w, "  %s\t%s\t%s left\n", l.Name, verdict, l.Remaining)
	}
	if answer.Ticket != "" {
		fmt.Fprintf(w, "ticket, good for %s: %s\n", answer.Hold.Duration(), answer.Ticket)
	}
	return w.Flush()
}

func allowedOrDenied(allowed bool) string {
	if allowed {
		return "allowed"
	}
	return "denied"
}
