// Package access defines who calls the control plane, and what each role may do.
package access

import (
	"slices"
)

// Role says what a token may do.
type Role string

// These are the roles. From Viewer up to Admin, each may do all that the role before it may.
const (
	Viewer   Role = "viewer"
	Editor   Role = "editor"
	Approver Role = "approver"
	Admin    Role = "admin"
	// Node may only watch the policy and send reports. An admin may do those things too.
	Node Role = "node"
)

// Roles returns every role, from Viewer up to Admin, and then Node.
func Roles() []Role { return []Role{Viewer, Editor, Approver, Admin, Node} }

// May reports whether the role r is enough for an action that needs the role needed.
func (r Role) May(needed Role) bool {
	if r == Node || needed == Node {
		return r == needed || r == Admin
	}
	return slices.Index(Roles(), r) >= slices.Index(Roles(), needed)
}

// Actor identifies who made a call. The audit log records its Name.
type Actor struct {
	Name string
	Role Role
}

// These actors are built in. No stored token can be given one of their names.
var (
	// Root is the holder of the node's own admin token.
	Root = Actor{Name: "admin", Role: Admin}
	// System is the control plane itself, as when an exemption expires.
	System = Actor{Name: "(weir)"}
	// File is the author of the versions that are loaded from a policy file.
	File = Actor{Name: "(file)"}
	// Anonymous is a caller whose token is missing or wrong.
	Anonymous = Actor{Name: "(anonymous)"}
)
