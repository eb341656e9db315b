package server

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"

	"github.com/weirhq/weir/internal/event"
	"github.com/weirhq/weir/internal/policy"
	"github.com/weirhq/weir/internal/watch"
	"github.com/weirhq/weir/internal/yamlfile"
)

func (n *node) readPolicy() (p *policy.Policy, source []byte, err error) {
	if source = policy.Starter(); n.PolicyFile != "" {
		if source, err = yamlfile.ReadFile(n.PolicyFile); err != nil {
			return nil, nil, fmt.Errorf("read the policy: %w", err)
		}
	}
	if p, err = policy.Parse(source); err != nil {
		return nil, nil, fmt.Errorf("%s is not a valid policy:\n%w", n.PolicyFile, err)
	}
	return p, source, nil
}

// followPolicy keeps the last good policy whenever the file is not one.
func (n *node) followPolicy(ctx context.Context, source []byte) {
	if info, err := os.Stat(n.PolicyFile); err == nil && !info.Mode().IsRegular() {
		return // a pipe can be read only once
	}
	watch.File{Path: n.PolicyFile, Read: yamlfile.ReadFile}.Follow(ctx, source, func(source []byte, err error) {
		var p *policy.Policy
		if err == nil {
			p, err = policy.Parse(source)
		}
		if err != nil {
			_, version := n.engine.Policy()
			n.events.Emit(slog.LevelError, event.PolicyRejected,
				slog.String("file", n.PolicyFile), slog.Int64("keeping_version", version), slog.String("error", fmt.Sprintf("%.2000s", err)))
			return
		}
		n.engine.SetPolicy(p)
		n.announcePolicy()
	})
}

func (n *node) announcePolicy() {
	const mostWarnings = 20
	p, version := n.engine.Policy()
	n.events.Emit(slog.LevelInfo, event.PolicyLoaded,
		slog.String("source", cmp.Or(n.PolicyFile, "starter")), slog.Int64("version", version), slog.Int("limits", len(p.Limits)))
	for _, warning := range p.Warnings[:min(len(p.Warnings), mostWarnings)] {
		n.events.Emit(slog.LevelWarn, event.PolicyWarning, slog.String("warning", warning.String()))
	}
}
