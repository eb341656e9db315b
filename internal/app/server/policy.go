package server

import (
	"cmp"
	"fmt"
	"log/slog"
	"strings"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/engine"
)

func (n *node) announce(v engine.Version) {
	n.events.Emit(
		slog.LevelInfo,
		event.PolicyLoaded,
		slog.String(
			"source",
			cmp.Or(n.PolicyFile, "control"),
		),
		slog.Int64("version", v.Number),
		slog.Int("limits", len(v.Limits)),
	)
	var warnings []string
	for _, warning := range v.Warnings {
		warnings = append(warnings, warning.String())
	}
	var gapped []string
	for _, l := range v.AllLimits() {
		if gaps := v.Gaps(l); gaps != nil {
			gapped = append(gapped, fmt.Sprintf("limit %q: %s", l.Name, strings.Join(gaps, "; ")))
		}
	}
	// Beside a gateway, which has none of these gaps, they would read as if its limits were off.
	if gapped != nil && n.Gateway.File != "" {
		gapped = []string{
			"if you use forward-auth or Envoy as well as the gateway, some limits do less there, as `weir validate` of the policy shows",
		}
	}
	n.warn(append(warnings, gapped...))
	if routes := n.routes.Load(); routes != nil {
		n.warnOfGateway(routes.Against(v.Policy))
	}
}

func (n *node) warn(warnings []string) {
	const most = 20
	if len(warnings) > most {
		warnings = append(
			warnings[:most:most],
			fmt.Sprintf("and %d more, which `weir validate` shows", len(warnings)-most),
		)
	}
	for _, warning := range warnings {
		n.events.Emit(slog.LevelWarn, event.PolicyWarning, slog.String("warning", warning))
	}
}

func brief(err error) slog.Attr { return slog.String("error", fmt.Sprintf("%.2000s", err)) }
