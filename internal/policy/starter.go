package policy

import (
	_ "embed" // for the starter policy
	"net/netip"
)

//go:embed starter.yaml
var starter string

// Starter is the text of the policy that a new user begins with.
func Starter() []byte { return []byte(starter) }

// Empty limits nothing.
func Empty() *Policy {
	return &Policy{Sources: Sources{TrustedProxies: []netip.Prefix{}, Attributes: []Source{}}}
}
