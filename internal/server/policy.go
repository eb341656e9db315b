package server

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"strings"

	"github.com/weirhq/weir/internal/event"
	"github.com/weirhq/weir/internal/policy"
	"github.com/weirhq/weir/internal/watch"
	"github.com/weirhq/weir/internal/yamlfile"
)

// hasPolicy is false for a node that serves only Envoy files.
func (c *Config) hasPolicy() bool { return c.PolicyFile != "" || c.EnvoyConfig == "" }

func (n *node) readPolicy() (p *policy.Policy, source []byte, err error) {
	if source = policy.Starter(); !n.hasPolicy() {
		source = []byte("limits: []")
	} else if n.PolicyFile != "" {
		if source, err = yamlfile.ReadFile(n.PolicyFile); err != nil {
			return nil, nil, fmt.Errorf("read the policy: %w", err)
		}
	}
	if p, err = policy.ParseIn(filepath.Dir(n.PolicyFile), source); err != nil {
		return nil, nil, fmt.Errorf("%s is not a valid policy:\n%w", n.PolicyFile, err)
	}
	return p, source, nil
}

// followPolicy keeps the last good policy whenever the file is not one.
func (n *node) followPolicy(ctx context.Context, source []byte) {
	watch.One(n.PolicyFile, yamlfile.ReadFile).Follow(ctx, []watch.File{{Path: n.PolicyFile, Content: source}}, func(files []watch.File, err error) {
		var p *policy.Policy
		if err == nil {
			p, err = policy.ParseIn(filepath.Dir(n.PolicyFile), files[0].Content)
		}
		if err == nil {
			err = n.policy.Set(p)
		}
		if _, version := n.policy.Engine.Policy(); err != nil {
			n.events.Emit(slog.LevelError, event.PolicyRejected, slog.String("file", n.PolicyFile), slog.Int64("keeping_version", version), brief(err))
		} else {
			n.announcePolicy()
		}
	})
}

func (n *node) announcePolicy() {
	p, version := n.policy.Engine.Policy()
	n.events.Emit(slog.LevelInfo, event.PolicyLoaded,
		slog.String("source", cmp.Or(n.PolicyFile, "starter")), slog.Int64("version", version), slog.Int("limits", len(p.Limits)))
	var warnings []string
	for _, warning := range p.Warnings {
		warnings = append(warnings, warning.String())
	}
	for _, l := range p.AllLimits() {
		if gaps := p.Gaps(l); gaps != nil {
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
