// Package buildinfo says which build of Weir this is. "Version" is taken, by policies.
package buildinfo

import (
	"cmp"
	"runtime/debug"
)

// stamped is set by the linker, in `make dist`.
var stamped string

// Name is the release's, or else what Go recorded of the commit.
func Name() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return cmp.Or(stamped, info.Main.Version, "unknown")
	}
	return cmp.Or(stamped, "unknown")
}
