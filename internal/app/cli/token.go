package cli

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/base/authtoken"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/frontend/admin"
)

const tokensPath = "/v1/tokens"

func (a *app) tokenCommand() *cobra.Command {
	return group(
		"token",
		"Make, list and revoke named tokens",
		"  weir token create alice --role approver",
		a.createTokenCommand(),
		a.listTokensCommand(),
		a.revokeTokenCommand(),
	)
}

func (a *app) createTokenCommand() *cobra.Command {
	var wanted admin.NewToken
	cmd := &cobra.Command{
		Use:   "create NAME --role ROLE",
		Short: "Make a token, and print it this once",
		Args:  exactly("the token"),
		Long: "Make a token, and print it this once. Its name is who the history and the audit log say acted.\n" +
			"A viewer reads. An editor also proposes, promotes, rolls back and edits tables. An approver also approves.\n" +
			"An admin does everything. A node only follows the policy.",
		Example: "  weir token create alice --role approver\n  export WEIR_CONTROL_TOKEN=$(weir token create fleet --role node)",
	}
	cmd.Flags().Var(oneOf(&wanted.Role, control.Roles()...), "role", "what it may do")
	required(cmd, "role")
	return a.withAdmin(cmd, func(s *invocation) error {
		wanted.Name = s.args[0]
		made, err := post[control.Token](s, tokensPath, wanted)
		return s.show(made, err, func() {
			fmt.Fprintf(s.errs, "The token of %s (%s), which is not shown again:\n", made.Name, made.Role)
			s.say("%s", made.Secret)
		})
	})
}

func (a *app) listTokensCommand() *cobra.Command {
	return a.withAdmin(
		&cobra.Command{Use: "list", Short: "List the named tokens", Example: "  weir token list", Args: cobra.NoArgs},
		func(s *invocation) error {
			list, err := get[map[string][]control.Token](s, tokensPath)
			return s.show(list, err, func() {
				s.table(
					"no named tokens",
					"NAME\tROLE\tCREATED\tBY\tREVOKED",
					rowsOf(list["tokens"], func(k control.Token) []any {
						return []any{k.Name, k.Role, k.CreatedAt, k.CreatedBy, k.RevokedAt}
					}),
				)
			})
		},
	)
}

func (a *app) revokeTokenCommand() *cobra.Command {
	return a.withAdmin(&cobra.Command{
		Use:     "revoke NAME|TOKEN",
		Short:   "End a token at once",
		Example: "  weir token revoke alice",
		Args:    exactly("the token"),
	}, func(s *invocation) error {
		if authtoken.IsMade(s.args[0]) {
			s.args[0] = "sha256:" + authtoken.Digest(strings.TrimSpace(s.args[0]))
		}
		var revoked control.Token
		err := s.Admin(s.ctx, http.MethodDelete, tokensPath+"/"+url.PathEscape(s.args[0]), nil, &revoked)
		return s.show(revoked, err, func() { s.say("the token of %s is revoked", revoked.Name) })
	})
}
