package server

import (
	"cmp"
	"fmt"
	"log/slog"
	"strings"

	"github.com/weirhq/weir/internal/engine"
	"github.com/weirhq/weir/internal/event"
)

func (n *node) announce(v engine.Version) {
	n.events.Emit(slog.LevelInfo, event.PolicyLoaded,
		slog.String("source", cmp.Or(n.PolicyFile, "control")), slog.Int64("version", v.Number), slog.Int("limits", len(v.Limits)))
	var warnings []string
	for _, warning := range v.Warnings {
		warnings = append(warnings, warning.String())
	}
	for _, l := range v.AllLimits() {
		if gaps := v.Gaps(l); gaps != nil {
			warnings = append(warnings, fmt.Sprintf("limit %q: %s", l.Name, strings.Join(gaps, "; ")))
		}
	}
	n.warn(warnings)
}

func (n *node) warn(warnings []string) {
	const most = 20
	if len(warnings) > most {
		warnings = append(warnings[:most:most], fmt.Sprintf("and %d more, which `weir validate` shows", len(warnings)-most))
	}
	for _, warning := range warnings {
		n.events.Emit(slog.LevelWarn, event.PolicyWarning, slog.String("warning", warning))
	}
}

func brief(err error) slog.Attr { return slog.String("error", fmt.Sprintf("%.2000s", err)) }
