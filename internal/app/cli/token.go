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
	return groupCommand(
		"token",
		"Create, list and revoke access tokens",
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
		Short: "Create a token, and print its secret once",
		Args:  exactArgs("the token"),
		Long: "Create a token, and print its secret, which cannot be shown again.\n" +
			"The history and the audit log record each action under the token's name. The roles are:\n" +
			"  viewer    can read\n" +
			"  editor    can also propose, promote, roll back and edit tables\n" +
			"  approver  can also approve\n" +
			"  admin     can do everything\n  node      can only fetch the policy and send reports",
		Example: "  weir token create alice --role approver\n" +
			"  export WEIR_CONTROL_TOKEN=$(weir token create fleet --role node)",
	}
	cmd.Flags().Var(oneOf(&wanted.Role, control.Roles()...), "role", "the token's role")
	markRequired(cmd, "role")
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
	cmd := &cobra.Command{Use: "list", Short: "List the named tokens", Example: "  weir token list", Args: cobra.NoArgs}
	return a.withAdmin(cmd, func(s *invocation) error {
		list, err := get[map[string][]control.Token](s, tokensPath)
		return s.show(list, err, func() {
			rows := rowsOf(list["tokens"], func(k control.Token) []any {
				return []any{k.Name, k.Role, k.CreatedAt, k.CreatedBy, k.RevokedAt}
			})
			s.table("no named tokens", "NAME\tROLE\tCREATED\tBY\tREVOKED", rows)
		})
	})
}

func (a *app) revokeTokenCommand() *cobra.Command {
	return a.withAdmin(&cobra.Command{
		Use:     "revoke NAME|TOKEN",
		Short:   "Revoke a token immediately",
		Example: "  weir token revoke alice",
		Args:    exactArgs("the token"),
	}, func(s *invocation) error {
		// If the argument is the secret itself, only its digest goes into the URL.
		if authtoken.ContainsGenerated(s.args[0]) {
			s.args[0] = "sha256:" + authtoken.Digest(strings.TrimSpace(s.args[0]))
		}
		var revoked control.Token
		err := s.Admin(s.ctx, http.MethodDelete, tokensPath+"/"+url.PathEscape(s.args[0]), nil, &revoked)
		return s.show(revoked, err, func() { s.say("the token of %s is revoked", revoked.Name) })
	})
}
