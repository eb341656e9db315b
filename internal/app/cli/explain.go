package cli

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
)

const denialsPath = "/v1/denials/"

// attributesOf parses NAME=VALUE arguments.
func attributesOf(args []string) (map[string]string, error) {
	attributes := map[string]string{}
	err := parsePairs(args, "an attribute like tenant=acme", func(name, value string) { attributes[name] = value })
	return attributes, err
}

func parseDenial(text string) (decision.ID, error) {
	id, err := decision.ParseID(text)
	if err != nil {
		return id, usageError{fmt.Errorf("%.64q is no id: %w", text, err)}
	}
	return id, nil
}

// namesID reports whether the arguments start with a denial's ID, and not with an attribute.
func namesID(args []string) bool { return len(args) > 0 && !strings.Contains(args[0], "=") }

// denialOf parses a denial's ID, and any attributes that follow it.
func denialOf(args []string) (decision.ID, map[string]string, error) {
	id, err := parseDenial(args[0])
	if err != nil {
		return id, nil, err
	}
	attributes, err := attributesOf(args[1:])
	if err != nil {
		return id, nil, usageError{err}
	}
	return id, attributes, nil
}

func (a *app) explainCommand() *cobra.Command {
	var costs []string
	cmd := &cobra.Command{
		Use:   "explain ID [NAME=VALUE...] | NAME=VALUE...",
		Short: "Explain why a request was denied, or how a request would be decided now",
		Long: "With the ID of a denial from any node, show the limit, policy version, key and counts behind it.\n" +
			"With an ID and attributes, also check that the denial was for those attributes, " +
			"and fail if it was not.\n" +
			"With attributes alone, show what the node would decide now, without counting the request.",
		Example: "  weir explain 065b0e1f3c2a10a1b2c3d4e5f6000001\n" +
			"  weir explain 065b0e1f3c2a10a1b2c3d4e5f6000001 tenant=acme\n" +
			"  weir explain tenant=acme user=u1 path=/api/chat",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) == 0 {
				return errors.New("name a denial's id, or attributes; `weir denial list` has the latest ids")
			}
			return nil
		},
	}
	cmd.Flags().StringArrayVar(&costs, "cost", nil,
		"without an ID, the request's cost: a number of requests, or `UNIT=AMOUNT`; repeat it for several units")
	return a.withAdmin(cmd, func(s *invocation) error {
		if !namesID(s.args) {
			return s.explainNow(costs)
		}
		return s.explainDenial()
	})
}

func (s *invocation) explainDenial() error {
	id, attributes, err := denialOf(s.args)
	if err != nil {
		return err
	}
	var x control.Explained
	if len(attributes) == 0 {
		x, err = get[control.Explained](s, denialsPath+id.String())
	} else {
		x, err = post[control.Explained](s, denialsPath+id.String()+"/confirm", control.Guess{Attributes: attributes})
	}
	if err := s.show(x, err, func() { s.printDenial(x) }); err != nil {
		return err
	}
	if c := x.Confirmation; c != nil && !c.Matches {
		fmt.Fprintf(s.errs, "It was not for %.200s.\n", c.Key)
		return errReported
	}
	return nil
}

// explainNow prints what the node would decide for the attributes in the arguments.
func (s *invocation) explainNow(costs []string) (err error) {
	var request decision.Request
	q := decision.Question{Cost: map[string]amount.Decimal{}}
	q.Attributes, err = attributesOf(s.args)
	err = cmp.Or(err, addCosts(&request, costs))
	if err != nil {
		return usageError{err}
	}
	for _, cost := range request.Costs {
		q.Cost[cost.Unit] = cost.Amount
	}
	x, err := post[decision.Explanation](s, "/v1/explain", q)
	return s.show(x, err, func() {
		s.say("Now, on node %s, under %s, it would be %s.", oneLine(x.Node), describeVersion(&x), describeVerdict(&x))
		s.printVerdicts(&x)
		var unread []string
		for _, name := range slices.Sorted(maps.Keys(q.Attributes)) {
			if _, isRead := x.Attributes[name]; !isRead {
				unread = append(unread, name)
			}
		}
		if len(unread) > 0 {
			s.warn([]string{"the policy does not read " + strings.Join(unread, ", ")})
		}
	})
}

func describeVersion(x *decision.Explanation) string {
	if x.Canary == x.PolicyVersion && x.Canary != 0 {
		return fmt.Sprintf("version %d (the canary)", x.PolicyVersion)
	}
	return fmt.Sprint("version ", x.PolicyVersion)
}

func describeVerdict(x *decision.Explanation) string {
	limit := policy.Printable(x.Limit)
	switch x.Reason {
	case decision.OK:
		return "allowed"
	case decision.Exempt:
		return "allowed, with the exemption " + policy.Printable(x.Exemption)
	case decision.LimitExceeded:
		retryAfter := time.Duration(x.RetryAfter) * time.Millisecond
		return fmt.Sprintf("denied by %s, for %.200s, with a retry after %v", limit, x.Key, retryAfter)
	case decision.CostTooLarge:
		return fmt.Sprintf("denied by %s, for %.200s, since its cost is more than that ever allows", limit, x.Key)
	case decision.MissingAttribute:
		return fmt.Sprintf("denied by %s, since it lacks an attribute that the limit counts by: %.200s", limit, x.Key)
	case decision.UnknownCaller:
		return "denied, since the lookup has no row for the caller"
	case decision.StoreUnavailable:
		return fmt.Sprintf("denied by %s, since the store gave no answer", limit)
	case decision.Overloaded:
		return "denied, since the node had no room or no time for it"
	}
	return "answered with " + oneLine(string(x.Reason))
}

// printVerdicts prints what each limit decided, and the request's attributes.
func (s *invocation) printVerdicts(x *decision.Explanation) {
	if x.Degraded && x.Reason != decision.Overloaded {
		s.say(
			"The store gave no answer, so each limit's failure mode did. " +
				"Under local, the numbers are those of the node's emergency share.",
		)
	}
	s.say("")
	rows := rowsOf(x.Limits, func(v decision.Verdict) []any {
		verdict := "over"
		if v.Allowed {
			verdict = "within"
		}
		if v.Shadow {
			verdict += ", in shadow"
		}
		if v.OnFailure != "" {
			verdict += ", failing " + v.OnFailure
		}
		quota := v.Quota + " (" + v.Algorithm
		if v.Override {
			quota += ", overridden"
		}
		return []any{
			v.Name,
			verdict,
			fmt.Sprintf("%.200s", v.Key),
			quota + ")",
			strings.TrimSuffix(v.Cost.String()+" "+v.Unit, " "+amount.Requests),
			v.Remaining,
			time.Duration(v.ResetAfter) * time.Millisecond,
			cmp.Or(v.Owner, "-"),
		}
	})
	s.table("No limit had a say.", "LIMIT\tVERDICT\tKEY\tQUOTA\tCOST\tLEFT\tFULL IN\tOWNER", rows)
	if len(x.Attributes) > 0 {
		s.say("\nAttributes: %s", describeAttributes(x.Attributes))
	}
}

func describeAttributes(attributes map[string]string) string {
	var words []string
	for _, name := range slices.Sorted(maps.Keys(attributes)) {
		words = append(words, fmt.Sprintf("%s=%.200s", policy.Printable(name), policy.Printable(attributes[name])))
	}
	return strings.Join(words, " ")
}

func (s *invocation) printDenial(x control.Explained) {
	verdict := describeVerdict(&x.Explanation)
	if x.FromID &&
		(x.Reason == decision.LimitExceeded || x.Reason == decision.CostTooLarge || x.Reason == decision.MissingAttribute) {
		verdict = fmt.Sprintf("denied by %s (%s)", policy.Printable(x.Limit), x.Reason)
	}
	s.say(
		"At %s, on node %s, under %s, it was %s.",
		x.Time.Format("2006-01-02T15:04:05.000Z07:00"),
		oneLine(strings.TrimSpace(x.Node+" "+x.Region)),
		describeVersion(&x.Explanation),
		verdict,
	)
	if c := x.Confirmation; c != nil && c.Matches {
		s.say("Confirmed: it was for %.200s.", c.Key)
	}
	if x.Like != (decision.ID{}) {
		s.say(
			"It was one of %d like denials that share a record, "+
				"so the numbers and attributes here are those of one at %s.",
			x.Alike+1,
			x.Like.Instant().Format("15:04:05.000"),
		)
	}
	if x.FromID {
		s.printWithoutRecord(x)
	} else {
		s.printVerdicts(&x.Explanation)
	}
	if x.Wrong != nil {
		s.say("%s marked it as wrong at %s: %s", x.Wrong.By, formatTime(x.Wrong.At), oneLine(x.Wrong.Reason))
	} else if x.Reason == decision.LimitExceeded && !x.Degraded && x.Key != "" {
		named := "the id"
		if len(x.KeyedBy) > 0 {
			named = "the id and those attributes"
		}
		s.say(
			"\nIf that was wrong, `weir denial mark %s --reason R` says so. `weir reset` with %s empties the counter.",
			x.ID,
			named,
		)
	}
}

// printWithoutRecord prints the end of the explanation for a denial that is known only from its ID.
func (s *invocation) printWithoutRecord(x control.Explained) {
	if x.Degraded && x.Reason != decision.Overloaded {
		s.say("The store gave no answer, so the limit's failure mode did.")
	}
	s.say("That is read from the id. The denial has no record, so its numbers are not known.")
	if x.Key == "" && len(x.KeyedBy) > 0 {
		s.say("`weir explain %s %s=VALUE` says whether it was for that key.",
			x.ID, oneLine(strings.Join(x.KeyedBy, "=VALUE ")))
	}
}
