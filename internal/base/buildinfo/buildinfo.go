// Package buildinfo identifies this build of Weir. It avoids the word "version", which elsewhere in
// Weir means a version of a policy.
package buildinfo

import (
	"cmp"
	"runtime/debug"
)

// stamped is the name of the release. `make dist` sets it through the linker.
var stamped string

// Name returns the name of the release. For other builds it returns the module version that Go
// recorded, or "unknown".
func Name() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return cmp.Or(stamped, info.Main.Version, "unknown")
	}
	return cmp.Or(stamped, "unknown")
}
