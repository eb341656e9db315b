package server

import (
	"fmt"

	"github.com/weirhq/weir/internal/base/filewatch"
	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/frontend/envoyconfig"
	"github.com/weirhq/weir/internal/gateway/config"
)

// inputs are the files that a node was given, as they were at its start. Each is read only once,
// since it may be a pipe.
type inputs struct {
	// policy and routes are nil for a node that has no such file.
	policy       *parsedPolicy
	routes       *config.Config
	gatewayFiles []filewatch.File
	envoyFiles   []filewatch.File
}

// readInputs finds every fault that the files have, alone or together, and changes nothing.
func (n *node) readInputs() (in inputs, err error) {
	if n.PolicyFile != "" {
		content, err := yamlfile.ReadFile(n.PolicyFile)
		if err != nil {
			return in, fmt.Errorf("read the policy: %w", err)
		}
		in.policy, err = parsePolicy(n.PolicyFile, content)
		if err != nil {
			return in, n.invalidPolicy(err)
		}
	}
	if n.Gateway.File != "" {
		in.gatewayFiles, err = n.gatewaySource().Load()
		if err != nil {
			return in, fmt.Errorf("read the gateway's file: %w", err)
		}
		in.routes, err = n.parseGateway(in.gatewayFiles)
		if err != nil {
			return in, n.invalidGateway(err)
		}
	}
	if in.policy != nil && in.routes != nil {
		if _, err := in.routes.Against(in.policy.Policy); err != nil {
			return in, n.invalidGateway(err)
		}
	}
	if n.EnvoyConfig != "" {
		in.envoyFiles, err = envoyconfig.Source(n.EnvoyConfig).Load()
		if err != nil {
			return in, fmt.Errorf("read the Envoy config: %w", err)
		}
		_, err = envoyconfig.Parse(in.envoyFiles, n.Envoy.MergeDomains)
	}
	return in, err
}
