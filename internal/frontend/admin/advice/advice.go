// Package advice puts the control plane's hints into words. The control plane knows no flags and no
// commands, so its refusals carry a refusal.Hint, and this package adds the text that names them.
// The admin API and the weir command both use it, so their users read the same messages.
package advice

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/weirhq/weir/internal/base/authtoken"
	"github.com/weirhq/weir/internal/control/refusal"
)

// Describe returns the message of err. If err wraps a refusal that has a hint, the refusal's part
// of the message includes the advice.
func Describe(err error) string {
	refused, ok := errors.AsType[*refusal.Error](err)
	if !ok {
		return err.Error()
	}
	return strings.Replace(err.Error(), refused.Detail, Add(refused.Detail, refused.Hint), 1)
}

// Add returns the text of a refusal or a warning together with the advice for its hint. It returns
// the text unchanged for the zero hint.
func Add(text string, hint refusal.Hint) string {
	switch hint.Code {
	case refusal.BadDatabaseURL:
		return "--database: " + text
	case refusal.UnknownDatabase:
		return "--database must be a postgres:// URL, or sqlite for a file in the data dir"
	case refusal.NoDatabase:
		return "a control plane needs a --data-dir, or a --database"
	case refusal.NotABackup:
		return text + " that `weir backup` wrote"

	case refusal.NoToken:
		return "send the token in the " + authtoken.Header + " header (--token, or WEIR_TOKEN)"
	case refusal.NoSuchToken:
		return text + "; `weir token list` has their names"
	case refusal.RootToken:
		return text + "; replace its file or WEIR_ADMIN_TOKEN, and restart the node"

	case refusal.OwnPolicyFile:
		return "this node runs with --policy, so " + text + ": change that file, or start the node without --policy"
	case refusal.OtherPolicyFile:
		return hint.Name + " runs with --policy on this database, so its file is the source of truth"
	case refusal.Takeover:
		const format = "%s, so --policy %s may not replace version %d; " +
			"to try the file, give the node a data dir of its own and no --database; " +
			"to make it the whole fleet's policy, add --replace-version %[3]d"
		return fmt.Sprintf(format, hint.Cause, hint.Name, hint.Version)

	case refusal.StaleFile:
		const format = "%s; make the change on that one (`weir policy show`), or pass --base %d to replace it knowingly"
		return fmt.Sprintf(format, text, hint.Version)
	case refusal.StaleBase:
		return text + "; start from that one (`weir policy show`)"
	case refusal.OutdatedVersion:
		return text + "; make the change on that one (`weir policy show`), and propose it again"
	case refusal.MustAcknowledge:
		const format = "%s. If that is meant, pass %s (in the API, list the names in acknowledge)"
		return fmt.Sprintf(format, text, acknowledgeFlags(hint.Names))
	case refusal.NeedlessAcknowledge:
		return text + ", so leave out that --acknowledge"

	case refusal.OwnWork:
		return text + "; an admin may pass --self-approve with a --reason"
	case refusal.SelfApproveNeedsAdmin:
		return "only an admin may --self-approve"
	case refusal.SelfApproveNeedsReason:
		return "--self-approve needs a --reason"
	case refusal.TooLateToReview:
		return text + "; `weir policy rollback` takes a version back"
	case refusal.NotApproved:
		return fmt.Sprintf("%s; someone other than %s must run `weir policy approve %d`", text, hint.Name, hint.Version)

	case refusal.RolloutInProgress:
		return text + "; `weir policy rollback` ends that"
	case refusal.CanaryNeedsAttribute:
		return "a canary needs --by, the attribute that tells callers apart"
	case refusal.CanaryNeedsCallers:
		return "a canary needs a --percent above 0, or values to --include"
	case refusal.RollbackWeakens:
		return text + ". `weir policy rollback --dry-run` shows the diff"

	case refusal.EmptyTable:
		return text + "; `weir table import` adds them"
	case refusal.NeedsOneExpiry:
		return text + ": how long it lasts (--for), or when it ends (--expires)"
	case refusal.ExemptionTooLong:
		return text + " (the control plane's --max-exemption)"
	case refusal.BeyondHistory:
		return text + " (the control plane's --history)"
	case refusal.UnknownDenial:
		return text + ". `weir explain NAME=VALUE...` shows what applies to a caller now"
	}
	return text
}

// acknowledgeFlags returns the flags that acknowledge the named budgets, ready to paste into a
// shell.
func acknowledgeFlags(budgets []string) string {
	var flags []string
	for _, name := range budgets {
		flags = append(flags, "--acknowledge "+shellWord(name))
	}
	return strings.Join(flags, " ")
}

var plainWordPattern = regexp.MustCompile(`^[\pL\pN_.:/@+-]+$`)

// shellWord quotes a name for a shell, unless the name needs no quotes.
func shellWord(name string) string {
	if plainWordPattern.MatchString(name) {
		return name
	}
	return "'" + strings.ReplaceAll(name, "'", `'\''`) + "'"
}
