package server

import (
	"context"
	"log/slog"

	"github.com/weirhq/weir/internal/engine"
)

// observed logs each decision and finish, at the debug level only. Attributes
// stay out of the log, since they may be secrets.
func (n *node) observed(options engine.Options) engine.Options {
	if !n.Logger.Enabled(context.Background(), slog.LevelDebug) {
		return options
	}
	options.Observer = func(c *engine.Call) {
		var refusedBy []string
		for _, l := range c.Decision.Limits {
			if !l.Allowed {
				refusedBy = append(refusedBy, l.Limit.Name)
			}
		}
		n.Logger.Debug("decided", "id", c.Decision.ID.String(), "reason", c.Decision.Reason, "peek", c.Peek, "over", refusedBy)
	}
	options.FinishObserver = func(usage engine.Usage) {
		n.Logger.Debug("finished", "status", usage.Status, "latency", usage.Latency, "outcome", usage.Outcome)
	}
	return options
}
